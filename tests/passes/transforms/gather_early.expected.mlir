// The optimizer hides one gather, and the others move up by one place.
// RUN: --gather-early
module attributes {fsdp.costs = {gather_seconds_per_byte = 1.000000e-02 : f64, optimizer_seconds = 1.300000e+00 : f64}, fsdp.version = 3 : i64} {
  func.func @step(%arg0: index) {
    %c0 = arith.constant 0 : index
    %c1 = arith.constant 1 : index
    %0 = "fsdp.weight"() {bytes = 100 : i64, fqn = "a"} : () -> !fsdp.shard
    %1 = "fsdp.weight"() {bytes = 100 : i64, fqn = "b"} : () -> !fsdp.shard
    %2 = "fsdp.weight"() {bytes = 100 : i64, fqn = "c"} : () -> !fsdp.shard
    scf.for %arg1 = %c0 to %arg0 step %c1 {
      "fsdp.microbatch"(%arg1) : (index) -> ()
      %3 = "fsdp.all_gather"(%0) {early = true} : (!fsdp.shard) -> !fsdp.gathering
      %4 = "fsdp.all_gather"(%1) : (!fsdp.shard) -> !fsdp.gathering
      %5 = "fsdp.all_gather"(%2) : (!fsdp.shard) -> !fsdp.gathering
      %6 = "fsdp.wait"(%3) : (!fsdp.gathering) -> !fsdp.whole
      "fsdp.forward"(%6) {layer = "a", seconds = 5.000000e-01 : f64} : (!fsdp.whole) -> ()
      "fsdp.reshard"(%6) : (!fsdp.whole) -> ()
      %7 = "fsdp.wait"(%4) : (!fsdp.gathering) -> !fsdp.whole
      "fsdp.forward"(%7) {layer = "b", seconds = 5.000000e-01 : f64} : (!fsdp.whole) -> ()
      "fsdp.reshard"(%7) : (!fsdp.whole) -> ()
      %8 = "fsdp.wait"(%5) : (!fsdp.gathering) -> !fsdp.whole
      "fsdp.forward"(%8) {layer = "c", seconds = 5.000000e-01 : f64} : (!fsdp.whole) -> ()
      "fsdp.reshard"(%8) : (!fsdp.whole) -> ()
      "fsdp.loss"() : () -> ()
      "fsdp.backward"(%0, %1, %2) {layer = "c", operandSegmentSizes = array<i32: 0, 3>, seconds = 3.000000e+00 : f64} : (!fsdp.shard, !fsdp.shard, !fsdp.shard) -> ()
    }
    "fsdp.update"(%0, %1, %2) : (!fsdp.shard, !fsdp.shard, !fsdp.shard) -> ()
    return
  }
}
// -----
// It could hide all three, but the forward hides the last.
// RUN: --gather-early
module attributes {fsdp.costs = {gather_seconds_per_byte = 1.000000e-02 : f64, optimizer_seconds = 9.000000e+00 : f64}, fsdp.version = 3 : i64} {
  func.func @step(%arg0: index) {
    %c0 = arith.constant 0 : index
    %c1 = arith.constant 1 : index
    %0 = "fsdp.weight"() {bytes = 100 : i64, fqn = "a"} : () -> !fsdp.shard
    %1 = "fsdp.weight"() {bytes = 100 : i64, fqn = "b"} : () -> !fsdp.shard
    %2 = "fsdp.weight"() {bytes = 100 : i64, fqn = "c"} : () -> !fsdp.shard
    scf.for %arg1 = %c0 to %arg0 step %c1 {
      "fsdp.microbatch"(%arg1) : (index) -> ()
      %3 = "fsdp.all_gather"(%0) {early = true} : (!fsdp.shard) -> !fsdp.gathering
      %4 = "fsdp.all_gather"(%1) {early = true} : (!fsdp.shard) -> !fsdp.gathering
      %5 = "fsdp.all_gather"(%2) : (!fsdp.shard) -> !fsdp.gathering
      %6 = "fsdp.wait"(%3) : (!fsdp.gathering) -> !fsdp.whole
      "fsdp.forward"(%6) {layer = "a", seconds = 5.000000e-01 : f64} : (!fsdp.whole) -> ()
      "fsdp.reshard"(%6) : (!fsdp.whole) -> ()
      %7 = "fsdp.wait"(%4) : (!fsdp.gathering) -> !fsdp.whole
      "fsdp.forward"(%7) {layer = "b", seconds = 5.000000e-01 : f64} : (!fsdp.whole) -> ()
      "fsdp.reshard"(%7) : (!fsdp.whole) -> ()
      %8 = "fsdp.wait"(%5) : (!fsdp.gathering) -> !fsdp.whole
      "fsdp.forward"(%8) {layer = "c", seconds = 5.000000e-01 : f64} : (!fsdp.whole) -> ()
      "fsdp.reshard"(%8) : (!fsdp.whole) -> ()
      "fsdp.loss"() : () -> ()
      "fsdp.backward"(%0, %1, %2) {layer = "c", operandSegmentSizes = array<i32: 0, 3>, seconds = 3.000000e+00 : f64} : (!fsdp.shard, !fsdp.shard, !fsdp.shard) -> ()
    }
    "fsdp.update"(%0, %1, %2) : (!fsdp.shard, !fsdp.shard, !fsdp.shard) -> ()
    return
  }
}
// -----
// Only one bucket fits beside the optimizer's step.
// RUN: --gather-early
module attributes {fsdp.costs = {budget = 460 : i64, gather_seconds_per_byte = 1.000000e-02 : f64, optimizer_seconds = 9.000000e+00 : f64, optimizer_step = 200 : i64}, fsdp.version = 3 : i64} {
  func.func @step(%arg0: index) {
    %c0 = arith.constant 0 : index
    %c1 = arith.constant 1 : index
    %0 = "fsdp.weight"() {bytes = 100 : i64, fqn = "a"} : () -> !fsdp.shard
    %1 = "fsdp.weight"() {bytes = 100 : i64, fqn = "b"} : () -> !fsdp.shard
    %2 = "fsdp.weight"() {bytes = 100 : i64, fqn = "c"} : () -> !fsdp.shard
    scf.for %arg1 = %c0 to %arg0 step %c1 {
      "fsdp.microbatch"(%arg1) : (index) -> ()
      %3 = "fsdp.all_gather"(%0) {early = true} : (!fsdp.shard) -> !fsdp.gathering
      %4 = "fsdp.all_gather"(%1) : (!fsdp.shard) -> !fsdp.gathering
      %5 = "fsdp.all_gather"(%2) : (!fsdp.shard) -> !fsdp.gathering
      %6 = "fsdp.wait"(%3) : (!fsdp.gathering) -> !fsdp.whole
      "fsdp.forward"(%6) {layer = "a", seconds = 5.000000e-01 : f64} : (!fsdp.whole) -> ()
      "fsdp.reshard"(%6) : (!fsdp.whole) -> ()
      %7 = "fsdp.wait"(%4) : (!fsdp.gathering) -> !fsdp.whole
      "fsdp.forward"(%7) {layer = "b", seconds = 5.000000e-01 : f64} : (!fsdp.whole) -> ()
      "fsdp.reshard"(%7) : (!fsdp.whole) -> ()
      %8 = "fsdp.wait"(%5) : (!fsdp.gathering) -> !fsdp.whole
      "fsdp.forward"(%8) {layer = "c", seconds = 5.000000e-01 : f64} : (!fsdp.whole) -> ()
      "fsdp.reshard"(%8) : (!fsdp.whole) -> ()
      "fsdp.loss"() : () -> ()
      "fsdp.backward"(%0, %1, %2) {layer = "c", operandSegmentSizes = array<i32: 0, 3>, seconds = 3.000000e+00 : f64} : (!fsdp.shard, !fsdp.shard, !fsdp.shard) -> ()
    }
    "fsdp.update"(%0, %1, %2) : (!fsdp.shard, !fsdp.shard, !fsdp.shard) -> ()
    return
  }
}
// -----
// Nothing is held for speed under "min".
// RUN: --gather-early
module attributes {fsdp.costs = {gather_seconds_per_byte = 1.000000e-02 : f64, goal = "min", optimizer_seconds = 9.000000e+00 : f64}, fsdp.off = {"early gathers" = "they take memory"}, fsdp.version = 3 : i64} {
  func.func @step(%arg0: index) {
    %c0 = arith.constant 0 : index
    %c1 = arith.constant 1 : index
    %0 = "fsdp.weight"() {bytes = 100 : i64, fqn = "a"} : () -> !fsdp.shard
    %1 = "fsdp.weight"() {bytes = 100 : i64, fqn = "b"} : () -> !fsdp.shard
    %2 = "fsdp.weight"() {bytes = 100 : i64, fqn = "c"} : () -> !fsdp.shard
    scf.for %arg1 = %c0 to %arg0 step %c1 {
      "fsdp.microbatch"(%arg1) : (index) -> ()
      %3 = "fsdp.all_gather"(%0) : (!fsdp.shard) -> !fsdp.gathering
      %4 = "fsdp.all_gather"(%1) : (!fsdp.shard) -> !fsdp.gathering
      %5 = "fsdp.wait"(%3) : (!fsdp.gathering) -> !fsdp.whole
      "fsdp.forward"(%5) {layer = "a", seconds = 5.000000e-01 : f64} : (!fsdp.whole) -> ()
      "fsdp.reshard"(%5) : (!fsdp.whole) -> ()
      %6 = "fsdp.all_gather"(%2) : (!fsdp.shard) -> !fsdp.gathering
      %7 = "fsdp.wait"(%4) : (!fsdp.gathering) -> !fsdp.whole
      "fsdp.forward"(%7) {layer = "b", seconds = 5.000000e-01 : f64} : (!fsdp.whole) -> ()
      "fsdp.reshard"(%7) : (!fsdp.whole) -> ()
      %8 = "fsdp.wait"(%6) : (!fsdp.gathering) -> !fsdp.whole
      "fsdp.forward"(%8) {layer = "c", seconds = 5.000000e-01 : f64} : (!fsdp.whole) -> ()
      "fsdp.reshard"(%8) : (!fsdp.whole) -> ()
      "fsdp.loss"() : () -> ()
      "fsdp.backward"(%0, %1, %2) {layer = "c", operandSegmentSizes = array<i32: 0, 3>, seconds = 3.000000e+00 : f64} : (!fsdp.shard, !fsdp.shard, !fsdp.shard) -> ()
    }
    "fsdp.update"(%0, %1, %2) : (!fsdp.shard, !fsdp.shard, !fsdp.shard) -> ()
    return
  }
}

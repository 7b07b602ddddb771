// Forward's reshard keeps a half, and backward gathers among two ranks.
// RUN: --apply-reshard-settings
module attributes {fsdp.costs = {ranks = 4 : i64}, fsdp.version = 3 : i64} {
  func.func @step(%arg0: index) {
    %c0 = arith.constant 0 : index
    %c1 = arith.constant 1 : index
    %0 = "fsdp.weight"() {bytes = 100 : i64, fqn = "a", reshard_to = 2 : i64} : () -> !fsdp.shard
    scf.for %arg1 = %c0 to %arg0 step %c1 {
      "fsdp.microbatch"(%arg1) : (index) -> ()
      %1 = "fsdp.all_gather"(%0) : (!fsdp.shard) -> !fsdp.gathering
      %2 = "fsdp.wait"(%1) : (!fsdp.gathering) -> !fsdp.whole
      "fsdp.forward"(%2) {layer = "a"} : (!fsdp.whole) -> ()
      "fsdp.reshard"(%2) {ranks = 2 : i64} : (!fsdp.whole) -> ()
      "fsdp.loss"() : () -> ()
      %3 = "fsdp.all_gather"(%0) {ranks = 2 : i64} : (!fsdp.shard) -> !fsdp.gathering
      %4 = "fsdp.wait"(%3) : (!fsdp.gathering) -> !fsdp.whole
      "fsdp.backward"(%4) {layer = "a", operandSegmentSizes = array<i32: 1, 0>} : (!fsdp.whole) -> ()
      "fsdp.reshard"(%4) : (!fsdp.whole) -> ()
    }
    return
  }
}
// -----
// Weights stay whole between steps.
// RUN: --apply-reshard-settings
module attributes {fsdp.costs = {ranks = 4 : i64}, fsdp.version = 3 : i64} {
  func.func @step(%arg0: index) {
    %c0 = arith.constant 0 : index
    %c1 = arith.constant 1 : index
    %0 = "fsdp.weight"() {bytes = 100 : i64, fqn = "a", retain = true, retained = true} : () -> !fsdp.shard
    scf.for %arg1 = %c0 to %arg0 step %c1 {
      "fsdp.microbatch"(%arg1) : (index) -> ()
      %1 = "fsdp.all_gather"(%0) {retained = true} : (!fsdp.shard) -> !fsdp.gathering
      %2 = "fsdp.wait"(%1) : (!fsdp.gathering) -> !fsdp.whole
      "fsdp.forward"(%2) {layer = "a"} : (!fsdp.whole) -> ()
      "fsdp.reshard"(%2) : (!fsdp.whole) -> ()
      "fsdp.loss"() : () -> ()
      %3 = "fsdp.all_gather"(%0) : (!fsdp.shard) -> !fsdp.gathering
      %4 = "fsdp.wait"(%3) : (!fsdp.gathering) -> !fsdp.whole
      "fsdp.backward"(%4) {layer = "a", operandSegmentSizes = array<i32: 1, 0>} : (!fsdp.whole) -> ()
      "fsdp.reshard"(%4) {retain = true} : (!fsdp.whole) -> ()
    }
    return
  }
}
// -----
// No gather sends a resident weight, nor a retained one in a step with no backward.
// RUN: --apply-reshard-settings
module attributes {fsdp.costs = {ranks = 4 : i64}, fsdp.version = 3 : i64} {
  func.func @step(%arg0: index) {
    %c0 = arith.constant 0 : index
    %c1 = arith.constant 1 : index
    %0 = "fsdp.weight"() {bytes = 100 : i64, fqn = "a", retained = true} : () -> !fsdp.shard
    %1 = "fsdp.weight"() {bytes = 100 : i64, fqn = "b", frozen = true, resident = true} : () -> !fsdp.shard
    scf.for %arg1 = %c0 to %arg0 step %c1 {
      "fsdp.microbatch"(%arg1) : (index) -> ()
      %2 = "fsdp.all_gather"(%0) {retained = true} : (!fsdp.shard) -> !fsdp.gathering
      %3 = "fsdp.wait"(%2) : (!fsdp.gathering) -> !fsdp.whole
      "fsdp.forward"(%3) {layer = "a"} : (!fsdp.whole) -> ()
      "fsdp.reshard"(%3) : (!fsdp.whole) -> ()
      %4 = "fsdp.all_gather"(%1) {retained = true} : (!fsdp.shard) -> !fsdp.gathering
      %5 = "fsdp.wait"(%4) : (!fsdp.gathering) -> !fsdp.whole
      "fsdp.forward"(%5) {layer = "b"} : (!fsdp.whole) -> ()
      "fsdp.reshard"(%5) : (!fsdp.whole) -> ()
      %6 = "fsdp.all_gather"(%0) {retained = true} : (!fsdp.shard) -> !fsdp.gathering
      %7 = "fsdp.wait"(%6) : (!fsdp.gathering) -> !fsdp.whole
      "fsdp.forward"(%7) {layer = "a"} : (!fsdp.whole) -> ()
      "fsdp.reshard"(%7) : (!fsdp.whole) -> ()
      "fsdp.loss"() : () -> ()
    }
    return
  }
}

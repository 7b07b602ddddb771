// In forward.
// RUN: --prefetch
module attributes {fsdp.version = 3 : i64} {
  func.func @step(%arg0: index) {
    %c0 = arith.constant 0 : index
    %c1 = arith.constant 1 : index
    %0 = "fsdp.weight"() {bytes = 100 : i64, fqn = "b"} : () -> !fsdp.shard
    scf.for %arg1 = %c0 to %arg0 step %c1 {
      "fsdp.microbatch"(%arg1) : (index) -> ()
      %1 = "fsdp.all_gather"(%0) : (!fsdp.shard) -> !fsdp.gathering
      "fsdp.forward"() {layer = "a"} : () -> ()
      %2 = "fsdp.wait"(%1) : (!fsdp.gathering) -> !fsdp.whole
      "fsdp.forward"(%2) {layer = "b"} : (!fsdp.whole) -> ()
    }
    return
  }
}
// -----
// In backward, a gather follows the reductions in the same place.
// RUN: --prefetch
module attributes {fsdp.version = 3 : i64} {
  func.func @step(%arg0: index) {
    %c0 = arith.constant 0 : index
    %c1 = arith.constant 1 : index
    %0 = "fsdp.weight"() {bytes = 100 : i64, fqn = "a"} : () -> !fsdp.shard
    %1 = "fsdp.weight"() {bytes = 100 : i64, fqn = "c"} : () -> !fsdp.shard
    scf.for %arg1 = %c0 to %arg0 step %c1 {
      "fsdp.microbatch"(%arg1) : (index) -> ()
      "fsdp.backward"(%1) {layer = "c", operandSegmentSizes = array<i32: 0, 1>} : (!fsdp.shard) -> ()
      %2 = "fsdp.reduce_scatter"(%1) : (!fsdp.shard) -> !fsdp.reducing
      "fsdp.wait"(%2) : (!fsdp.reducing) -> ()
      %3 = "fsdp.all_gather"(%0) : (!fsdp.shard) -> !fsdp.gathering
      "fsdp.backward"() {layer = "b", operandSegmentSizes = array<i32: 0, 0>} : () -> ()
      %4 = "fsdp.wait"(%3) : (!fsdp.gathering) -> !fsdp.whole
      "fsdp.backward"(%4) {layer = "a", operandSegmentSizes = array<i32: 1, 0>} : (!fsdp.whole) -> ()
    }
    "fsdp.update"(%1) : (!fsdp.shard) -> ()
    return
  }
}
// -----
// An urgent one goes before them.
// RUN: --prefetch
module attributes {fsdp.version = 3 : i64} {
  func.func @step(%arg0: index) {
    %c0 = arith.constant 0 : index
    %c1 = arith.constant 1 : index
    %0 = "fsdp.weight"() {bytes = 100 : i64, fqn = "a"} : () -> !fsdp.shard
    %1 = "fsdp.weight"() {bytes = 100 : i64, fqn = "c"} : () -> !fsdp.shard
    scf.for %arg1 = %c0 to %arg0 step %c1 {
      "fsdp.microbatch"(%arg1) : (index) -> ()
      "fsdp.backward"(%1) {layer = "c", operandSegmentSizes = array<i32: 0, 1>} : (!fsdp.shard) -> ()
      %2 = "fsdp.all_gather"(%0) {urgent} : (!fsdp.shard) -> !fsdp.gathering
      %3 = "fsdp.reduce_scatter"(%1) : (!fsdp.shard) -> !fsdp.reducing
      "fsdp.wait"(%3) : (!fsdp.reducing) -> ()
      "fsdp.backward"() {layer = "b", operandSegmentSizes = array<i32: 0, 0>} : () -> ()
      %4 = "fsdp.wait"(%2) : (!fsdp.gathering) -> !fsdp.whole
      "fsdp.backward"(%4) {layer = "a", operandSegmentSizes = array<i32: 1, 0>} : (!fsdp.whole) -> ()
    }
    "fsdp.update"(%1) : (!fsdp.shard) -> ()
    return
  }
}
// -----
// Into the previous microbatch.
// RUN: --peel --prefetch
module attributes {fsdp.costs = {microbatches = 2 : i64}, fsdp.version = 3 : i64} {
  func.func @step(%arg0: index) {
    %c0 = arith.constant 0 : index
    %c1 = arith.constant 1 : index
    %0 = "fsdp.weight"() {bytes = 100 : i64, fqn = "a"} : () -> !fsdp.shard
    %1 = arith.subi %arg0, %c1 : index
    "fsdp.microbatch"(%c0) : (index) -> ()
    %2 = "fsdp.all_gather"(%0) : (!fsdp.shard) -> !fsdp.gathering
    %3 = "fsdp.wait"(%2) : (!fsdp.gathering) -> !fsdp.whole
    "fsdp.forward"(%3) {layer = "a"} : (!fsdp.whole) -> ()
    %4 = "fsdp.all_gather"(%0) : (!fsdp.shard) -> !fsdp.gathering
    "fsdp.backward"() {layer = "b", operandSegmentSizes = array<i32: 0, 0>} : () -> ()
    %5 = scf.for %arg1 = %c1 to %1 step %c1 iter_args(%arg2 = %4) -> (!fsdp.gathering) {
      "fsdp.microbatch"(%arg1) : (index) -> ()
      %7 = "fsdp.wait"(%arg2) : (!fsdp.gathering) -> !fsdp.whole
      "fsdp.forward"(%7) {layer = "a"} : (!fsdp.whole) -> ()
      %8 = "fsdp.all_gather"(%0) : (!fsdp.shard) -> !fsdp.gathering
      "fsdp.backward"() {layer = "b", operandSegmentSizes = array<i32: 0, 0>} : () -> ()
      scf.yield %8 : !fsdp.gathering
    }
    "fsdp.microbatch"(%1) : (index) -> ()
    %6 = "fsdp.wait"(%5) : (!fsdp.gathering) -> !fsdp.whole
    "fsdp.forward"(%6) {layer = "a"} : (!fsdp.whole) -> ()
    "fsdp.backward"() {layer = "b", operandSegmentSizes = array<i32: 0, 0>} : () -> ()
    return
  }
}

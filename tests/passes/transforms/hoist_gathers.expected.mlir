// The first microbatch gathers for all.
// RUN: --peel --hoist-gathers
module attributes {fsdp.costs = {microbatches = 2 : i64}, fsdp.version = 3 : i64} {
  func.func @step(%arg0: index) {
    %c0 = arith.constant 0 : index
    %c1 = arith.constant 1 : index
    %0 = "fsdp.weight"() {bytes = 100 : i64, fqn = "a"} : () -> !fsdp.shard
    %1 = arith.subi %arg0, %c1 : index
    "fsdp.microbatch"(%c0) : (index) -> ()
    %2 = "fsdp.all_gather"(%0) {keep = true} : (!fsdp.shard) -> !fsdp.gathering
    %3 = "fsdp.wait"(%2) : (!fsdp.gathering) -> !fsdp.whole
    "fsdp.forward"(%3) {layer = "a"} : (!fsdp.whole) -> ()
    scf.for %arg1 = %c1 to %1 step %c1 {
      "fsdp.microbatch"(%arg1) : (index) -> ()
      "fsdp.forward"(%3) {layer = "a"} : (!fsdp.whole) -> ()
    }
    "fsdp.microbatch"(%1) : (index) -> ()
    "fsdp.forward"(%3) {layer = "a"} : (!fsdp.whole) -> ()
    return
  }
}
// -----
// Weights kept from backward to forward are carried round the loop.
// RUN: --peel --hoist-gathers
module attributes {fsdp.costs = {microbatches = 2 : i64}, fsdp.version = 3 : i64} {
  func.func @step(%arg0: index) {
    %c0 = arith.constant 0 : index
    %c1 = arith.constant 1 : index
    %0 = "fsdp.weight"() {bytes = 100 : i64, fqn = "a"} : () -> !fsdp.shard
    %1 = arith.subi %arg0, %c1 : index
    "fsdp.microbatch"(%c0) : (index) -> ()
    %2 = "fsdp.all_gather"(%0) {keep = true} : (!fsdp.shard) -> !fsdp.gathering
    %3 = "fsdp.wait"(%2) : (!fsdp.gathering) -> !fsdp.whole
    "fsdp.forward"(%3) {layer = "a"} : (!fsdp.whole) -> ()
    %4 = "fsdp.all_gather"(%0) : (!fsdp.shard) -> !fsdp.gathering
    %5 = "fsdp.wait"(%4) : (!fsdp.gathering) -> !fsdp.whole
    "fsdp.backward"(%5) {layer = "a", operandSegmentSizes = array<i32: 1, 0>} : (!fsdp.whole) -> ()
    %6 = scf.for %arg1 = %c1 to %1 step %c1 iter_args(%arg2 = %5) -> (!fsdp.whole) {
      "fsdp.microbatch"(%arg1) : (index) -> ()
      "fsdp.forward"(%arg2) {layer = "a"} : (!fsdp.whole) -> ()
      %9 = "fsdp.all_gather"(%0) : (!fsdp.shard) -> !fsdp.gathering
      %10 = "fsdp.wait"(%9) : (!fsdp.gathering) -> !fsdp.whole
      "fsdp.backward"(%10) {layer = "a", operandSegmentSizes = array<i32: 1, 0>} : (!fsdp.whole) -> ()
      scf.yield %10 : !fsdp.whole
    }
    "fsdp.microbatch"(%1) : (index) -> ()
    "fsdp.forward"(%6) {layer = "a"} : (!fsdp.whole) -> ()
    %7 = "fsdp.all_gather"(%0) : (!fsdp.shard) -> !fsdp.gathering
    %8 = "fsdp.wait"(%7) : (!fsdp.gathering) -> !fsdp.whole
    "fsdp.backward"(%8) {layer = "a", operandSegmentSizes = array<i32: 1, 0>} : (!fsdp.whole) -> ()
    return
  }
}

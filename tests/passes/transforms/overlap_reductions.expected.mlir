// The wait moves past the next site.
// RUN: --overlap-reductions
module attributes {fsdp.version = 3 : i64} {
  func.func @step(%arg0: index) {
    %c0 = arith.constant 0 : index
    %c1 = arith.constant 1 : index
    %0 = "fsdp.weight"() {bytes = 100 : i64, fqn = "b"} : () -> !fsdp.shard
    scf.for %arg1 = %c0 to %arg0 step %c1 {
      "fsdp.microbatch"(%arg1) : (index) -> ()
      "fsdp.backward"(%0) {layer = "b", operandSegmentSizes = array<i32: 0, 1>} : (!fsdp.shard) -> ()
      %1 = "fsdp.reduce_scatter"(%0) : (!fsdp.shard) -> !fsdp.reducing
      "fsdp.backward"() {layer = "a", operandSegmentSizes = array<i32: 0, 0>} : () -> ()
      "fsdp.wait"(%1) : (!fsdp.reducing) -> ()
    }
    "fsdp.update"(%0) : (!fsdp.shard) -> ()
    return
  }
}
// -----
// The wait moves into the next microbatch.
// RUN: --peel --overlap-reductions
module attributes {fsdp.costs = {microbatches = 2 : i64}, fsdp.version = 3 : i64} {
  func.func @step(%arg0: index) {
    %c0 = arith.constant 0 : index
    %c1 = arith.constant 1 : index
    %0 = "fsdp.weight"() {bytes = 100 : i64, fqn = "b"} : () -> !fsdp.shard
    %1 = arith.subi %arg0, %c1 : index
    "fsdp.microbatch"(%c0) : (index) -> ()
    "fsdp.forward"() {layer = "a"} : () -> ()
    "fsdp.backward"(%0) {layer = "b", operandSegmentSizes = array<i32: 0, 1>} : (!fsdp.shard) -> ()
    %2 = "fsdp.reduce_scatter"(%0) : (!fsdp.shard) -> !fsdp.reducing
    %3 = scf.for %arg1 = %c1 to %1 step %c1 iter_args(%arg2 = %2) -> (!fsdp.reducing) {
      "fsdp.microbatch"(%arg1) : (index) -> ()
      "fsdp.forward"() {layer = "a"} : () -> ()
      "fsdp.wait"(%arg2) : (!fsdp.reducing) -> ()
      "fsdp.backward"(%0) {layer = "b", operandSegmentSizes = array<i32: 0, 1>} : (!fsdp.shard) -> ()
      %5 = "fsdp.reduce_scatter"(%0) : (!fsdp.shard) -> !fsdp.reducing
      scf.yield %5 : !fsdp.reducing
    }
    "fsdp.microbatch"(%1) : (index) -> ()
    "fsdp.forward"() {layer = "a"} : () -> ()
    "fsdp.wait"(%3) : (!fsdp.reducing) -> ()
    "fsdp.backward"(%0) {layer = "b", operandSegmentSizes = array<i32: 0, 1>} : (!fsdp.shard) -> ()
    %4 = "fsdp.reduce_scatter"(%0) : (!fsdp.shard) -> !fsdp.reducing
    "fsdp.wait"(%4) : (!fsdp.reducing) -> ()
    "fsdp.update"(%0) : (!fsdp.shard) -> ()
    return
  }
}

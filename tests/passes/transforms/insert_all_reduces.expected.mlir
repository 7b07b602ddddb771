// One all-reduce, after the last microbatch's reduction.
// RUN: --peel --insert-all-reduces
module attributes {fsdp.costs = {microbatches = 2 : i64}, fsdp.version = 3 : i64} {
  func.func @step(%arg0: index) {
    %c0 = arith.constant 0 : index
    %c1 = arith.constant 1 : index
    %0 = "fsdp.weight"() {bytes = 100 : i64, fqn = "a", replicas = 2 : i64} : () -> !fsdp.shard
    %1 = arith.subi %arg0, %c1 : index
    "fsdp.microbatch"(%c0) : (index) -> ()
    "fsdp.backward"(%0) {layer = "a", operandSegmentSizes = array<i32: 0, 1>} : (!fsdp.shard) -> ()
    %2 = "fsdp.reduce_scatter"(%0) : (!fsdp.shard) -> !fsdp.reducing
    "fsdp.wait"(%2) : (!fsdp.reducing) -> ()
    "fsdp.backward"() {layer = "b", operandSegmentSizes = array<i32: 0, 0>} : () -> ()
    scf.for %arg1 = %c1 to %1 step %c1 {
      "fsdp.microbatch"(%arg1) : (index) -> ()
      "fsdp.backward"(%0) {layer = "a", operandSegmentSizes = array<i32: 0, 1>} : (!fsdp.shard) -> ()
      %5 = "fsdp.reduce_scatter"(%0) : (!fsdp.shard) -> !fsdp.reducing
      "fsdp.wait"(%5) : (!fsdp.reducing) -> ()
      "fsdp.backward"() {layer = "b", operandSegmentSizes = array<i32: 0, 0>} : () -> ()
    }
    "fsdp.microbatch"(%1) : (index) -> ()
    "fsdp.backward"(%0) {layer = "a", operandSegmentSizes = array<i32: 0, 1>} : (!fsdp.shard) -> ()
    %3 = "fsdp.reduce_scatter"(%0) : (!fsdp.shard) -> !fsdp.reducing
    "fsdp.wait"(%3) : (!fsdp.reducing) -> ()
    %4 = "fsdp.all_reduce"(%0) : (!fsdp.shard) -> !fsdp.reducing
    "fsdp.backward"() {layer = "b", operandSegmentSizes = array<i32: 0, 0>} : () -> ()
    "fsdp.wait"(%4) : (!fsdp.reducing) -> ()
    "fsdp.update"(%0) : (!fsdp.shard) -> ()
    return
  }
}

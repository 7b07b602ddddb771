// Every gradient is reduced.
// RUN: --insert-reduce-scatters
module attributes {fsdp.pending = ["insert-all-gathers", "place-reshards", "insert-all-reduces", "insert-recomputes", "assign-streams"], fsdp.version = 3 : i64} {
  func.func @step(%arg0: index) {
    %c0 = arith.constant 0 : index
    %c1 = arith.constant 1 : index
    %0 = "fsdp.weight"() {bytes = 100 : i64, fqn = "a"} : () -> !fsdp.shard
    %1 = "fsdp.weight"() {bytes = 100 : i64, fqn = "b"} : () -> !fsdp.shard
    scf.for %arg1 = %c0 to %arg0 step %c1 {
      "fsdp.microbatch"(%arg1) : (index) -> ()
      "fsdp.backward"(%1) {layer = "b", operandSegmentSizes = array<i32: 1, 0>} : (!fsdp.shard) -> ()
      "fsdp.backward"(%0, %0) {layer = "a", operandSegmentSizes = array<i32: 1, 1>} : (!fsdp.shard, !fsdp.shard) -> ()
      %2 = "fsdp.reduce_scatter"(%0) : (!fsdp.shard) -> !fsdp.reducing
      "fsdp.wait"(%2) : (!fsdp.reducing) -> ()
    }
    "fsdp.update"(%0) : (!fsdp.shard) -> ()
    return
  }
}
// -----
// Nothing is reduced under no_sync.
// RUN: --insert-reduce-scatters
module attributes {fsdp.costs = {sync = false}, fsdp.pending = ["insert-all-gathers", "place-reshards", "insert-all-reduces", "insert-recomputes", "assign-streams"], fsdp.version = 3 : i64} {
  func.func @step(%arg0: index) {
    %c0 = arith.constant 0 : index
    %c1 = arith.constant 1 : index
    %0 = "fsdp.weight"() {bytes = 100 : i64, fqn = "a"} : () -> !fsdp.shard
    %1 = "fsdp.weight"() {bytes = 100 : i64, fqn = "b"} : () -> !fsdp.shard
    scf.for %arg1 = %c0 to %arg0 step %c1 {
      "fsdp.microbatch"(%arg1) : (index) -> ()
      "fsdp.backward"(%1) {layer = "b", operandSegmentSizes = array<i32: 1, 0>} : (!fsdp.shard) -> ()
      "fsdp.backward"(%0, %0) {layer = "a", operandSegmentSizes = array<i32: 1, 1>} : (!fsdp.shard, !fsdp.shard) -> ()
    }
    "fsdp.update"(%0) : (!fsdp.shard) -> ()
    return
  }
}

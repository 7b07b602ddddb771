// Only the last reduction stays.
// RUN: --sink-reduce-scatters
module attributes {fsdp.version = 3 : i64} {
  func.func @step(%arg0: index) {
    %c0 = arith.constant 0 : index
    %c1 = arith.constant 1 : index
    %0 = "fsdp.weight"() {bytes = 100 : i64, fqn = "a"} : () -> !fsdp.shard
    scf.for %arg1 = %c0 to %arg0 step %c1 {
      "fsdp.microbatch"(%arg1) : (index) -> ()
      "fsdp.backward"(%0) {layer = "a", operandSegmentSizes = array<i32: 0, 1>} : (!fsdp.shard) -> ()
    }
    %1 = "fsdp.reduce_scatter"(%0) : (!fsdp.shard) -> !fsdp.reducing
    "fsdp.wait"(%1) : (!fsdp.reducing) -> ()
    "fsdp.update"(%0) : (!fsdp.shard) -> ()
    return
  }
}

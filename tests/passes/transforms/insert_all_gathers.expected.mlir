// Every read gets a gather, and nothing else does.
// RUN: --insert-all-gathers
module attributes {fsdp.pending = ["insert-reduce-scatters", "place-reshards", "insert-all-reduces", "insert-recomputes", "assign-streams"], fsdp.version = 3 : i64} {
  func.func @step(%arg0: index) {
    %c0 = arith.constant 0 : index
    %c1 = arith.constant 1 : index
    %0 = "fsdp.weight"() {bytes = 100 : i64, fqn = "a"} : () -> !fsdp.shard
    %1 = "fsdp.weight"() {bytes = 100 : i64, fqn = "b"} : () -> !fsdp.shard
    scf.for %arg1 = %c0 to %arg0 step %c1 {
      "fsdp.microbatch"(%arg1) : (index) -> ()
      %2 = "fsdp.all_gather"(%0) : (!fsdp.shard) -> !fsdp.gathering
      %3 = "fsdp.all_gather"(%1) : (!fsdp.shard) -> !fsdp.gathering
      %4 = "fsdp.wait"(%2) : (!fsdp.gathering) -> !fsdp.whole
      %5 = "fsdp.wait"(%3) : (!fsdp.gathering) -> !fsdp.whole
      "fsdp.forward"(%4, %5) {layer = "a"} : (!fsdp.whole, !fsdp.whole) -> ()
      "fsdp.backward"(%0) {layer = "a", operandSegmentSizes = array<i32: 0, 1>} : (!fsdp.shard) -> ()
    }
    "fsdp.update"(%0) : (!fsdp.shard) -> ()
    return
  }
}

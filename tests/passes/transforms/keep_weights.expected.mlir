// Only a gather that says `keep` goes.
// RUN: --keep-weights
module attributes {fsdp.version = 3 : i64} {
  func.func @step(%arg0: index) {
    %c0 = arith.constant 0 : index
    %c1 = arith.constant 1 : index
    %0 = "fsdp.weight"() {bytes = 100 : i64, fqn = "a"} : () -> !fsdp.shard
    scf.for %arg1 = %c0 to %arg0 step %c1 {
      "fsdp.microbatch"(%arg1) : (index) -> ()
      %1 = "fsdp.all_gather"(%0) : (!fsdp.shard) -> !fsdp.gathering
      %2 = "fsdp.wait"(%1) : (!fsdp.gathering) -> !fsdp.whole
      "fsdp.forward"(%2) {layer = "a"} : (!fsdp.whole) -> ()
      "fsdp.forward"(%2) {layer = "b"} : (!fsdp.whole) -> ()
      %3 = "fsdp.all_gather"(%0) : (!fsdp.shard) -> !fsdp.gathering
      %4 = "fsdp.wait"(%3) : (!fsdp.gathering) -> !fsdp.whole
      "fsdp.backward"(%4) {layer = "a", operandSegmentSizes = array<i32: 1, 0>} : (!fsdp.whole) -> ()
    }
    return
  }
}

// Each kind has a stream, unless one was set.
// RUN: --assign-streams
module attributes {fsdp.version = 3 : i64} {
  func.func @step(%arg0: index) {
    %c0 = arith.constant 0 : index
    %c1 = arith.constant 1 : index
    %0 = "fsdp.weight"() {bytes = 100 : i64, fqn = "a"} : () -> !fsdp.shard
    %1 = "fsdp.weight"() {bytes = 100 : i64, fqn = "b"} : () -> !fsdp.shard
    scf.for %arg1 = %c0 to %arg0 step %c1 {
      "fsdp.microbatch"(%arg1) : (index) -> ()
      %2 = "fsdp.all_gather"(%0) {stream = "gather"} : (!fsdp.shard) -> !fsdp.gathering
      %3 = "fsdp.reduce_scatter"(%0) {stream = "reduce"} : (!fsdp.shard) -> !fsdp.reducing
      %4 = "fsdp.all_gather"(%1) {stream = "mine"} : (!fsdp.shard) -> !fsdp.gathering
    }
    return
  }
}
// -----
// An offloaded shard's copies have streams too.
// RUN: --assign-streams
module attributes {fsdp.version = 3 : i64} {
  func.func @step(%arg0: index) {
    %c0 = arith.constant 0 : index
    %c1 = arith.constant 1 : index
    %0 = "fsdp.weight"() {bytes = 100 : i64, fqn = "a", offloaded_bytes = 50 : i64} : () -> !fsdp.shard
    scf.for %arg1 = %c0 to %arg0 step %c1 {
      "fsdp.microbatch"(%arg1) : (index) -> ()
      %1 = "fsdp.all_gather"(%0) {copy_stream = "copy-in", stream = "gather"} : (!fsdp.shard) -> !fsdp.gathering
      %2 = "fsdp.reduce_scatter"(%0) {copy_stream = "copy-out", stream = "reduce"} : (!fsdp.shard) -> !fsdp.reducing
    }
    return
  }
}

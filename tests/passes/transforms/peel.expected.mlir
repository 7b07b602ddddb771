// The first and the last microbatch get copies.
// RUN: --peel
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
    scf.for %arg1 = %c1 to %1 step %c1 {
      "fsdp.microbatch"(%arg1) : (index) -> ()
      %6 = "fsdp.all_gather"(%0) : (!fsdp.shard) -> !fsdp.gathering
      %7 = "fsdp.wait"(%6) : (!fsdp.gathering) -> !fsdp.whole
      "fsdp.forward"(%7) {layer = "a"} : (!fsdp.whole) -> ()
    }
    "fsdp.microbatch"(%1) : (index) -> ()
    %4 = "fsdp.all_gather"(%0) : (!fsdp.shard) -> !fsdp.gathering
    %5 = "fsdp.wait"(%4) : (!fsdp.gathering) -> !fsdp.whole
    "fsdp.forward"(%5) {layer = "a"} : (!fsdp.whole) -> ()
    return
  }
}
// -----
// A plan for one microbatch is left alone.
// RUN: --peel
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
    }
    return
  }
}

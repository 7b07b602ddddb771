// A recomputation reads its backward's weights. A layer at level 0 gets none.
// RUN: --insert-recomputes
module attributes {fsdp.version = 3 : i64} {
  func.func @step(%arg0: index) {
    %c0 = arith.constant 0 : index
    %c1 = arith.constant 1 : index
    %0 = "fsdp.weight"() {bytes = 100 : i64, fqn = "a"} : () -> !fsdp.shard
    scf.for %arg1 = %c0 to %arg0 step %c1 {
      "fsdp.microbatch"(%arg1) : (index) -> ()
      %1 = "fsdp.all_gather"(%0) : (!fsdp.shard) -> !fsdp.gathering
      %2 = "fsdp.wait"(%1) : (!fsdp.gathering) -> !fsdp.whole
      "fsdp.forward"(%2) {frees = [10, 40], layer = "a", level = 2 : i64, recompute_seconds = [1.000000e-01, 2.000000e-01]} : (!fsdp.whole) -> ()
      "fsdp.reshard"(%2) : (!fsdp.whole) -> ()
      "fsdp.forward"() {frees = [10, 40], layer = "b", recompute_seconds = [1.000000e-01, 2.000000e-01]} : () -> ()
      "fsdp.loss"() : () -> ()
      "fsdp.backward"() {layer = "b", operandSegmentSizes = array<i32: 0, 0>} : () -> ()
      %3 = "fsdp.all_gather"(%0) : (!fsdp.shard) -> !fsdp.gathering
      %4 = "fsdp.wait"(%3) : (!fsdp.gathering) -> !fsdp.whole
      "fsdp.recompute"(%4) {layer = "a", level = 2 : i64} : (!fsdp.whole) -> ()
      "fsdp.backward"(%4, %0) {layer = "a", operandSegmentSizes = array<i32: 1, 1>} : (!fsdp.whole, !fsdp.shard) -> ()
      "fsdp.reshard"(%4) : (!fsdp.whole) -> ()
    }
    "fsdp.update"(%0) : (!fsdp.shard) -> ()
    return
  }
}
// -----
// Each call of a layer has its own level, and backward takes the latest call first.
// RUN: --insert-recomputes
module attributes {fsdp.pending = ["insert-all-gathers", "insert-reduce-scatters", "place-reshards", "insert-all-reduces", "assign-streams"], fsdp.version = 3 : i64} {
  func.func @step(%arg0: index) {
    %c0 = arith.constant 0 : index
    %c1 = arith.constant 1 : index
    %0 = "fsdp.weight"() {bytes = 100 : i64, fqn = "a"} : () -> !fsdp.shard
    scf.for %arg1 = %c0 to %arg0 step %c1 {
      "fsdp.microbatch"(%arg1) : (index) -> ()
      "fsdp.forward"(%0) {frees = [10, 40], layer = "a", level = 1 : i64, recompute_seconds = [1.000000e-01, 2.000000e-01]} : (!fsdp.shard) -> ()
      "fsdp.forward"(%0) {frees = [10, 40], layer = "a", recompute_seconds = [1.000000e-01, 2.000000e-01]} : (!fsdp.shard) -> ()
      "fsdp.forward"(%0) {frees = [10, 40], layer = "a", level = 2 : i64, recompute_seconds = [1.000000e-01, 2.000000e-01]} : (!fsdp.shard) -> ()
      "fsdp.loss"() : () -> ()
      "fsdp.recompute"(%0) {layer = "a", level = 2 : i64} : (!fsdp.shard) -> ()
      "fsdp.backward"(%0) {layer = "a", operandSegmentSizes = array<i32: 1, 0>} : (!fsdp.shard) -> ()
      "fsdp.backward"(%0) {layer = "a", operandSegmentSizes = array<i32: 1, 0>} : (!fsdp.shard) -> ()
      "fsdp.recompute"(%0) {layer = "a", level = 1 : i64} : (!fsdp.shard) -> ()
      "fsdp.backward"(%0, %0) {layer = "a", operandSegmentSizes = array<i32: 1, 1>} : (!fsdp.shard, !fsdp.shard) -> ()
    }
    "fsdp.update"(%0) : (!fsdp.shard) -> ()
    return
  }
}
// -----
// After a level is edited, running the pass again replaces the old ops.
// RUN: --insert-recomputes
module attributes {fsdp.pending = ["insert-all-gathers", "insert-reduce-scatters", "place-reshards", "insert-all-reduces", "assign-streams"], fsdp.version = 3 : i64} {
  func.func @step(%arg0: index) {
    %c0 = arith.constant 0 : index
    %c1 = arith.constant 1 : index
    scf.for %arg1 = %c0 to %arg0 step %c1 {
      "fsdp.microbatch"(%arg1) : (index) -> ()
      "fsdp.forward"() {frees = [10, 40], layer = "a", level = 1 : i64, recompute_seconds = [1.000000e-01, 2.000000e-01]} : () -> ()
      "fsdp.forward"() {frees = [10, 40], layer = "b", recompute_seconds = [1.000000e-01, 2.000000e-01]} : () -> ()
      "fsdp.loss"() : () -> ()
      "fsdp.backward"() {layer = "b", operandSegmentSizes = array<i32: 0, 0>} : () -> ()
      "fsdp.recompute"() {layer = "a", level = 1 : i64} : () -> ()
      "fsdp.backward"() {layer = "a", operandSegmentSizes = array<i32: 0, 0>} : () -> ()
    }
    return
  }
}

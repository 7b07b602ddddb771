// The embedding's reduction hides behind the larger product. The norm goes with the last one.
// RUN: --defer-products
module attributes {fsdp.costs = {all_reduce_latency = 0.000000e+00 : f64, all_reduce_seconds_per_byte = 0.000000e+00 : f64, budget = 4611686018427387904 : i64, copy_seconds_per_byte = 0.000000e+00 : f64, elements = 1 : i64, gather_latency = 1.000000e-05 : f64, gather_seconds_per_byte = 1.000000e-09 : f64, goal = "bytes", gradients = 0 : i64, holding = false, lost_seconds_per_byte = 0.000000e+00 : f64, margin = 0.000000e+00 : f64, microbatches = 1 : i64, optimizer = 0 : i64, optimizer_step = 0 : i64, other = 0 : i64, other_calls = 0 : i64, ranks = 2 : i64, reduce_latency = 1.000000e-03 : f64, reduce_seconds_per_byte = 3.000000e-03 : f64, rows = 0 : i64, shards = 0 : i64, spare = 4611686018427387904 : i64, sync = true}, fsdp.pending = ["insert-all-gathers", "insert-reduce-scatters", "place-reshards", "insert-all-reduces", "insert-recomputes", "assign-streams"], fsdp.version = 3 : i64} {
  func.func @step(%arg0: index) {
    %c0 = arith.constant 0 : index
    %c1 = arith.constant 1 : index
    %0 = "fsdp.weight"() {bytes = 100 : i64, fqn = "e"} : () -> !fsdp.shard
    %1 = "fsdp.weight"() {bytes = 100 : i64, fqn = "q", product_seconds = 3.000000e-01 : f64} : () -> !fsdp.shard
    %2 = "fsdp.weight"() {bytes = 200 : i64, fqn = "up", product_seconds = 6.000000e-01 : f64} : () -> !fsdp.shard
    %3 = "fsdp.weight"() {bytes = 2 : i64, fqn = "norm"} : () -> !fsdp.shard
    scf.for %arg1 = %c0 to %arg0 step %c1 {
      "fsdp.microbatch"(%arg1) : (index) -> ()
      "fsdp.forward"(%0) {layer = "e"} : (!fsdp.shard) -> ()
      "fsdp.forward"(%1, %2, %3) {layer = "a", seconds = 1.000000e+00 : f64} : (!fsdp.shard, !fsdp.shard, !fsdp.shard) -> ()
      "fsdp.loss"() {live = 50 : i64, peak = 50 : i64} : () -> ()
      "fsdp.backward"(%1, %2, %3) {layer = "a", live = "0 + 42*N/1", operandSegmentSizes = array<i32: 3, 0>, operand_bytes = "40*N", operand_seconds = 1.000000e-02 : f64, peak = "350 + 42*N/1", seconds = "1.11*N"} : (!fsdp.shard, !fsdp.shard, !fsdp.shard) -> ()
      "fsdp.backward"(%0) {layer = "e", live = "0 + 42*N/1", operandSegmentSizes = array<i32: 0, 1>, peak = "100 + 42*N/1"} : (!fsdp.shard) -> ()
      "fsdp.products"(%2) {layer = "a", live = "0 + 42*N/1", operandSegmentSizes = array<i32: 0, 1>, peak = "0 + 42*N/1 + 200", seconds = "0.6*N"} : (!fsdp.shard) -> ()
      "fsdp.products"(%1, %3) {layer = "a", live = 0 : i64, operandSegmentSizes = array<i32: 0, 2>, peak = "0 + 42*N/1 + 102", seconds = "0.3*N"} : (!fsdp.shard, !fsdp.shard) -> ()
    }
    "fsdp.update"(%0, %1, %2, %3) : (!fsdp.shard, !fsdp.shard, !fsdp.shard, !fsdp.shard) -> ()
    return
  }
}
// -----
// On a fast link nothing is gained.
// RUN: --defer-products
module attributes {fsdp.costs = {all_reduce_latency = 0.000000e+00 : f64, all_reduce_seconds_per_byte = 0.000000e+00 : f64, budget = 4611686018427387904 : i64, copy_seconds_per_byte = 0.000000e+00 : f64, elements = 1 : i64, gather_latency = 1.000000e-05 : f64, gather_seconds_per_byte = 1.000000e-09 : f64, goal = "bytes", gradients = 0 : i64, holding = false, lost_seconds_per_byte = 0.000000e+00 : f64, margin = 0.000000e+00 : f64, microbatches = 1 : i64, optimizer = 0 : i64, optimizer_step = 0 : i64, other = 0 : i64, other_calls = 0 : i64, ranks = 2 : i64, reduce_latency = 1.000000e-03 : f64, reduce_seconds_per_byte = 9.9999999999999995E-7 : f64, rows = 0 : i64, shards = 0 : i64, spare = 4611686018427387904 : i64, sync = true}, fsdp.off = {"deferred products" = "they would gain under 1%"}, fsdp.pending = ["insert-all-gathers", "insert-reduce-scatters", "place-reshards", "insert-all-reduces", "insert-recomputes", "assign-streams"], fsdp.version = 3 : i64} {
  func.func @step(%arg0: index) {
    %c0 = arith.constant 0 : index
    %c1 = arith.constant 1 : index
    %0 = "fsdp.weight"() {bytes = 100 : i64, fqn = "e"} : () -> !fsdp.shard
    %1 = "fsdp.weight"() {bytes = 100 : i64, fqn = "q", product_seconds = 3.000000e-01 : f64} : () -> !fsdp.shard
    %2 = "fsdp.weight"() {bytes = 200 : i64, fqn = "up", product_seconds = 6.000000e-01 : f64} : () -> !fsdp.shard
    %3 = "fsdp.weight"() {bytes = 2 : i64, fqn = "norm"} : () -> !fsdp.shard
    scf.for %arg1 = %c0 to %arg0 step %c1 {
      "fsdp.microbatch"(%arg1) : (index) -> ()
      "fsdp.forward"(%0) {layer = "e"} : (!fsdp.shard) -> ()
      "fsdp.forward"(%1, %2, %3) {layer = "a", seconds = 1.000000e+00 : f64} : (!fsdp.shard, !fsdp.shard, !fsdp.shard) -> ()
      "fsdp.loss"() {live = 50 : i64, peak = 50 : i64} : () -> ()
      "fsdp.backward"(%1, %2, %3, %1, %2, %3) {layer = "a", operandSegmentSizes = array<i32: 3, 3>, operand_bytes = "40*N", operand_seconds = 1.000000e-02 : f64, peak = 350 : i64, seconds = 2.000000e+00 : f64} : (!fsdp.shard, !fsdp.shard, !fsdp.shard, !fsdp.shard, !fsdp.shard, !fsdp.shard) -> ()
      "fsdp.backward"(%0) {layer = "e", operandSegmentSizes = array<i32: 0, 1>, peak = 100 : i64} : (!fsdp.shard) -> ()
    }
    "fsdp.update"(%0, %1, %2, %3) : (!fsdp.shard, !fsdp.shard, !fsdp.shard, !fsdp.shard) -> ()
    return
  }
}
// -----
// The operands would not fit.
// RUN: --defer-products
module attributes {fsdp.costs = {all_reduce_latency = 0.000000e+00 : f64, all_reduce_seconds_per_byte = 0.000000e+00 : f64, budget = 1000 : i64, copy_seconds_per_byte = 0.000000e+00 : f64, elements = 1 : i64, gather_latency = 1.000000e-05 : f64, gather_seconds_per_byte = 1.000000e-09 : f64, goal = "bytes", gradients = 0 : i64, holding = false, lost_seconds_per_byte = 0.000000e+00 : f64, margin = 0.000000e+00 : f64, microbatches = 1 : i64, optimizer = 0 : i64, optimizer_step = 0 : i64, other = 0 : i64, other_calls = 0 : i64, ranks = 2 : i64, reduce_latency = 1.000000e-03 : f64, reduce_seconds_per_byte = 3.000000e-03 : f64, rows = 0 : i64, shards = 0 : i64, spare = 4611686018427387904 : i64, sync = true}, fsdp.off = {"deferred products" = "the budget has no room for their operands"}, fsdp.pending = ["insert-all-gathers", "insert-reduce-scatters", "place-reshards", "insert-all-reduces", "insert-recomputes", "assign-streams"], fsdp.version = 3 : i64} {
  func.func @step(%arg0: index) {
    %c0 = arith.constant 0 : index
    %c1 = arith.constant 1 : index
    %0 = "fsdp.weight"() {bytes = 100 : i64, fqn = "e"} : () -> !fsdp.shard
    %1 = "fsdp.weight"() {bytes = 100 : i64, fqn = "q", product_seconds = 3.000000e-01 : f64} : () -> !fsdp.shard
    %2 = "fsdp.weight"() {bytes = 200 : i64, fqn = "up", product_seconds = 6.000000e-01 : f64} : () -> !fsdp.shard
    %3 = "fsdp.weight"() {bytes = 2 : i64, fqn = "norm"} : () -> !fsdp.shard
    scf.for %arg1 = %c0 to %arg0 step %c1 {
      "fsdp.microbatch"(%arg1) : (index) -> ()
      "fsdp.forward"(%0) {layer = "e"} : (!fsdp.shard) -> ()
      "fsdp.forward"(%1, %2, %3) {layer = "a", seconds = 1.000000e+00 : f64} : (!fsdp.shard, !fsdp.shard, !fsdp.shard) -> ()
      "fsdp.loss"() {live = 50 : i64, peak = 50 : i64} : () -> ()
      "fsdp.backward"(%1, %2, %3, %1, %2, %3) {layer = "a", operandSegmentSizes = array<i32: 3, 3>, operand_bytes = "40*N", operand_seconds = 1.000000e-02 : f64, peak = 350 : i64, seconds = 2.000000e+00 : f64} : (!fsdp.shard, !fsdp.shard, !fsdp.shard, !fsdp.shard, !fsdp.shard, !fsdp.shard) -> ()
      "fsdp.backward"(%0) {layer = "e", operandSegmentSizes = array<i32: 0, 1>, peak = 100 : i64} : (!fsdp.shard) -> ()
    }
    "fsdp.update"(%0, %1, %2, %3) : (!fsdp.shard, !fsdp.shard, !fsdp.shard, !fsdp.shard) -> ()
    return
  }
}

// Two microbatches take turns in each layer. Around the loss, each runs alone.
// RUN: --bucket --jam
module attributes {fsdp.costs = {all_reduce_latency = 0.000000e+00 : f64, all_reduce_seconds_per_byte = 0.000000e+00 : f64, budget = 4611686018427387904 : i64, copy_seconds_per_byte = 0.000000e+00 : f64, elements = 10 : i64, gather_latency = 1.000000e-05 : f64, gather_seconds_per_byte = 8.000000e-03 : f64, goal = "bytes", gradients = 0 : i64, holding = false, jams_forward = true, lost_seconds_per_byte = 0.000000e+00 : f64, margin = 0.000000e+00 : f64, member_bytes = 0 : i64, microbatches = 2 : i64, most_jammed = 8 : i64, optimizer = 0 : i64, optimizer_seconds = 0.000000e+00 : f64, optimizer_step = 0 : i64, other = 0 : i64, other_calls = 0 : i64, ranks = 2 : i64, reduce_latency = 1.000000e-05 : f64, reduce_seconds_per_byte = 8.000000e-03 : f64, rows = 0 : i64, shards = 0 : i64, spare = 4611686018427387904 : i64, sync = true}, fsdp.pending = ["insert-all-gathers", "insert-reduce-scatters", "place-reshards", "insert-all-reduces", "insert-recomputes", "assign-streams"], fsdp.version = 3 : i64} {
  func.func @step(%arg0: index) {
    %c0 = arith.constant 0 : index
    %c1 = arith.constant 1 : index
    %0 = "fsdp.weight"() {bytes = 100 : i64, fqn = "a"} : () -> !fsdp.shard
    %1 = "fsdp.weight"() {bytes = 100 : i64, fqn = "b"} : () -> !fsdp.shard
    %2 = "fsdp.bucket"(%0) {label = "a"} : (!fsdp.shard) -> !fsdp.shard
    %3 = "fsdp.bucket"(%1) {label = "b"} : (!fsdp.shard) -> !fsdp.shard
    %c2 = arith.constant 2 : index
    scf.for %arg1 = %c0 to %arg0 step %c2 {
      "fsdp.microbatch"(%arg1) {jam = 2 : i64} : (index) -> ()
      "fsdp.forward"(%2) {layer = "a", live = "100*N/10", member = 0 : i64, peak = "100*N/10", seconds = 1.000000e+00 : f64} : (!fsdp.shard) -> ()
      "fsdp.forward"(%2) {layer = "a", live = "200*N/10", member = 1 : i64, peak = "200*N/10", seconds = 1.000000e+00 : f64} : (!fsdp.shard) -> ()
      "fsdp.forward"(%3) {layer = "b", live = "300*N/10", member = 0 : i64, peak = "300*N/10", seconds = 1.000000e+00 : f64} : (!fsdp.shard) -> ()
      "fsdp.loss"() {live = "300*N/10", member = 0 : i64, peak = "300*N/10"} : () -> ()
      "fsdp.backward"(%3, %3) {layer = "b", live = "200*N/10", member = 0 : i64, operandSegmentSizes = array<i32: 1, 1>, peak = "400*N/10", seconds = 2.000000e+00 : f64} : (!fsdp.shard, !fsdp.shard) -> ()
      "fsdp.forward"(%3) {layer = "b", live = "300*N/10", member = 1 : i64, peak = "300*N/10", seconds = 1.000000e+00 : f64} : (!fsdp.shard) -> ()
      "fsdp.loss"() {live = "300*N/10", member = 1 : i64, peak = "300*N/10"} : () -> ()
      "fsdp.backward"(%3, %3) {layer = "b", live = "200*N/10", member = 1 : i64, operandSegmentSizes = array<i32: 1, 1>, peak = "400*N/10", seconds = 2.000000e+00 : f64} : (!fsdp.shard, !fsdp.shard) -> ()
      "fsdp.backward"(%2, %2) {layer = "a", live = "100*N/10", member = 0 : i64, operandSegmentSizes = array<i32: 1, 1>, peak = "300*N/10", seconds = 2.000000e+00 : f64} : (!fsdp.shard, !fsdp.shard) -> ()
      "fsdp.backward"(%2, %2) {layer = "a", live = "0*N/10", member = 1 : i64, operandSegmentSizes = array<i32: 1, 1>, peak = "200*N/10", seconds = 2.000000e+00 : f64} : (!fsdp.shard, !fsdp.shard) -> ()
    }
    "fsdp.update"(%0, %1) : (!fsdp.shard, !fsdp.shard) -> ()
    return
  }
}
// -----
// Each forward runs whole, where the script would notice anything else.
// RUN: --bucket --jam
module attributes {fsdp.costs = {all_reduce_latency = 0.000000e+00 : f64, all_reduce_seconds_per_byte = 0.000000e+00 : f64, budget = 4611686018427387904 : i64, copy_seconds_per_byte = 0.000000e+00 : f64, elements = 10 : i64, gather_latency = 1.000000e-05 : f64, gather_seconds_per_byte = 8.000000e-03 : f64, goal = "bytes", gradients = 0 : i64, holding = false, jams_forward = false, lost_seconds_per_byte = 0.000000e+00 : f64, margin = 0.000000e+00 : f64, member_bytes = 0 : i64, microbatches = 2 : i64, most_jammed = 8 : i64, optimizer = 0 : i64, optimizer_seconds = 0.000000e+00 : f64, optimizer_step = 0 : i64, other = 0 : i64, other_calls = 0 : i64, ranks = 2 : i64, reduce_latency = 1.000000e-05 : f64, reduce_seconds_per_byte = 8.000000e-03 : f64, rows = 0 : i64, shards = 0 : i64, spare = 4611686018427387904 : i64, sync = true}, fsdp.pending = ["insert-all-gathers", "insert-reduce-scatters", "place-reshards", "insert-all-reduces", "insert-recomputes", "assign-streams"], fsdp.version = 3 : i64} {
  func.func @step(%arg0: index) {
    %c0 = arith.constant 0 : index
    %c1 = arith.constant 1 : index
    %0 = "fsdp.weight"() {bytes = 100 : i64, fqn = "a"} : () -> !fsdp.shard
    %1 = "fsdp.weight"() {bytes = 100 : i64, fqn = "b"} : () -> !fsdp.shard
    %2 = "fsdp.bucket"(%0) {label = "a"} : (!fsdp.shard) -> !fsdp.shard
    %3 = "fsdp.bucket"(%1) {label = "b"} : (!fsdp.shard) -> !fsdp.shard
    %c2 = arith.constant 2 : index
    scf.for %arg1 = %c0 to %arg0 step %c2 {
      "fsdp.microbatch"(%arg1) {jam = 2 : i64} : (index) -> ()
      "fsdp.forward"(%2) {layer = "a", live = "100*N/10", member = 0 : i64, peak = "100*N/10", seconds = 1.000000e+00 : f64} : (!fsdp.shard) -> ()
      "fsdp.forward"(%3) {layer = "b", live = "200*N/10", member = 0 : i64, peak = "200*N/10", seconds = 1.000000e+00 : f64} : (!fsdp.shard) -> ()
      "fsdp.loss"() {live = "200*N/10", member = 0 : i64, peak = "200*N/10"} : () -> ()
      "fsdp.backward"(%3, %3) {layer = "b", live = "100*N/10", member = 0 : i64, operandSegmentSizes = array<i32: 1, 1>, peak = "300*N/10", seconds = 2.000000e+00 : f64} : (!fsdp.shard, !fsdp.shard) -> ()
      "fsdp.forward"(%2) {layer = "a", live = "200*N/10", member = 1 : i64, peak = "200*N/10", seconds = 1.000000e+00 : f64} : (!fsdp.shard) -> ()
      "fsdp.forward"(%3) {layer = "b", live = "300*N/10", member = 1 : i64, peak = "300*N/10", seconds = 1.000000e+00 : f64} : (!fsdp.shard) -> ()
      "fsdp.loss"() {live = "300*N/10", member = 1 : i64, peak = "300*N/10"} : () -> ()
      "fsdp.backward"(%3, %3) {layer = "b", live = "200*N/10", member = 1 : i64, operandSegmentSizes = array<i32: 1, 1>, peak = "400*N/10", seconds = 2.000000e+00 : f64} : (!fsdp.shard, !fsdp.shard) -> ()
      "fsdp.backward"(%2, %2) {layer = "a", live = "100*N/10", member = 0 : i64, operandSegmentSizes = array<i32: 1, 1>, peak = "300*N/10", seconds = 2.000000e+00 : f64} : (!fsdp.shard, !fsdp.shard) -> ()
      "fsdp.backward"(%2, %2) {layer = "a", live = "0*N/10", member = 1 : i64, operandSegmentSizes = array<i32: 1, 1>, peak = "200*N/10", seconds = 2.000000e+00 : f64} : (!fsdp.shard, !fsdp.shard) -> ()
    }
    "fsdp.update"(%0, %1) : (!fsdp.shard, !fsdp.shard) -> ()
    return
  }
}
// -----
// The activations of two do not fit.
// RUN: --bucket --jam
module attributes {fsdp.costs = {budget = 450 : i64, elements = 10 : i64, gather_seconds_per_byte = 8.000000e-03 : f64, microbatches = 2 : i64, most_jammed = 8 : i64, reduce_seconds_per_byte = 8.000000e-03 : f64}, fsdp.off = {"jammed microbatches" = "the budget has no room for the activations of two microbatches"}, fsdp.pending = ["insert-all-gathers", "insert-reduce-scatters", "place-reshards", "insert-all-reduces", "insert-recomputes", "assign-streams"], fsdp.version = 3 : i64} {
  func.func @step(%arg0: index) {
    %c0 = arith.constant 0 : index
    %c1 = arith.constant 1 : index
    %0 = "fsdp.weight"() {bytes = 100 : i64, fqn = "a"} : () -> !fsdp.shard
    %1 = "fsdp.weight"() {bytes = 100 : i64, fqn = "b"} : () -> !fsdp.shard
    %2 = "fsdp.bucket"(%0) {label = "a"} : (!fsdp.shard) -> !fsdp.shard
    %3 = "fsdp.bucket"(%1) {label = "b"} : (!fsdp.shard) -> !fsdp.shard
    scf.for %arg1 = %c0 to %arg0 step %c1 {
      "fsdp.microbatch"(%arg1) : (index) -> ()
      "fsdp.forward"(%2) {layer = "a", live = "10*N", peak = "10*N", seconds = 1.000000e+00 : f64} : (!fsdp.shard) -> ()
      "fsdp.forward"(%3) {layer = "b", live = "20*N", peak = "20*N", seconds = 1.000000e+00 : f64} : (!fsdp.shard) -> ()
      "fsdp.loss"() {live = "20*N", peak = "20*N"} : () -> ()
      "fsdp.backward"(%3, %3) {layer = "b", live = "10*N", operandSegmentSizes = array<i32: 1, 1>, peak = "20*N + 100", seconds = 2.000000e+00 : f64} : (!fsdp.shard, !fsdp.shard) -> ()
      "fsdp.backward"(%2, %2) {layer = "a", operandSegmentSizes = array<i32: 1, 1>, peak = "10*N + 100", seconds = 2.000000e+00 : f64} : (!fsdp.shard, !fsdp.shard) -> ()
    }
    "fsdp.update"(%0, %1) : (!fsdp.shard, !fsdp.shard) -> ()
    return
  }
}

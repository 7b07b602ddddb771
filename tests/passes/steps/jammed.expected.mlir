// After defer-products:
module attributes {fsdp.costs = {budget = 900 : i64, elements = 10 : i64, gather_seconds_per_byte = 8.000000e-02 : f64, microbatches = 4 : i64, most_jammed = 2 : i64, reduce_seconds_per_byte = 8.000000e-02 : f64}, fsdp.off = {"deferred products" = "no weight's gradient in the last layers is a compiled matrix product"}, fsdp.pending = ["insert-all-gathers", "insert-reduce-scatters", "place-reshards", "insert-all-reduces", "insert-recomputes", "assign-streams"], fsdp.version = 3 : i64} {
  func.func @step(%arg0: index) {
    %c0 = arith.constant 0 : index
    %c1 = arith.constant 1 : index
    %0 = "fsdp.weight"() {bytes = 100 : i64, fqn = "a"} : () -> !fsdp.shard
    %1 = "fsdp.weight"() {bytes = 100 : i64, fqn = "b"} : () -> !fsdp.shard
    scf.for %arg1 = %c0 to %arg0 step %c1 {
      "fsdp.microbatch"(%arg1) : (index) -> ()
      "fsdp.forward"(%0) {layer = "a", live = "10*N", peak = "10*N", seconds = 1.000000e+00 : f64} : (!fsdp.shard) -> ()
      "fsdp.forward"(%1) {layer = "b", live = "20*N", peak = "20*N", seconds = 1.000000e+00 : f64} : (!fsdp.shard) -> ()
      "fsdp.loss"() {live = "20*N", peak = "20*N"} : () -> ()
      "fsdp.backward"(%1, %1) {layer = "b", live = "10*N", operandSegmentSizes = array<i32: 1, 1>, peak = "20*N + 100", seconds = 2.000000e+00 : f64} : (!fsdp.shard, !fsdp.shard) -> ()
      "fsdp.backward"(%0, %0) {layer = "a", operandSegmentSizes = array<i32: 1, 1>, peak = "10*N + 100", seconds = 2.000000e+00 : f64} : (!fsdp.shard, !fsdp.shard) -> ()
    }
    "fsdp.update"(%0, %1) : (!fsdp.shard, !fsdp.shard) -> ()
    return
  }
}
// -----
// After bucket:
module attributes {fsdp.costs = {budget = 900 : i64, elements = 10 : i64, gather_seconds_per_byte = 8.000000e-02 : f64, microbatches = 4 : i64, most_jammed = 2 : i64, reduce_seconds_per_byte = 8.000000e-02 : f64}, fsdp.off = {"deferred products" = "no weight's gradient in the last layers is a compiled matrix product"}, fsdp.pending = ["insert-all-gathers", "insert-reduce-scatters", "place-reshards", "insert-all-reduces", "insert-recomputes", "assign-streams"], fsdp.version = 3 : i64} {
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
// -----
// After jam:
module attributes {fsdp.costs = {all_reduce_latency = 0.000000e+00 : f64, all_reduce_seconds_per_byte = 0.000000e+00 : f64, budget = 900 : i64, copy_seconds_per_byte = 0.000000e+00 : f64, elements = 10 : i64, gather_latency = 1.000000e-05 : f64, gather_seconds_per_byte = 8.000000e-02 : f64, goal = "bytes", gradients = 100 : i64, holding = false, jams_forward = true, lost_seconds_per_byte = 0.000000e+00 : f64, margin = 0.000000e+00 : f64, member_bytes = 0 : i64, microbatches = 4 : i64, most_jammed = 2 : i64, optimizer = 0 : i64, optimizer_seconds = 0.000000e+00 : f64, optimizer_step = 0 : i64, other = 0 : i64, other_calls = 0 : i64, ranks = 2 : i64, reduce_latency = 1.000000e-05 : f64, reduce_seconds_per_byte = 8.000000e-02 : f64, rows = 0 : i64, shards = 0 : i64, spare = 4611686018427387904 : i64, sync = true}, fsdp.off = {"deferred products" = "no weight's gradient in the last layers is a compiled matrix product"}, fsdp.pending = ["insert-all-gathers", "insert-reduce-scatters", "place-reshards", "insert-all-reduces", "insert-recomputes", "assign-streams"], fsdp.version = 3 : i64} {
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
// After peel: no change.
// -----
// After insert-all-gathers:
module attributes {fsdp.costs = {all_reduce_latency = 0.000000e+00 : f64, all_reduce_seconds_per_byte = 0.000000e+00 : f64, budget = 900 : i64, copy_seconds_per_byte = 0.000000e+00 : f64, elements = 10 : i64, gather_latency = 1.000000e-05 : f64, gather_seconds_per_byte = 8.000000e-02 : f64, goal = "bytes", gradients = 100 : i64, holding = false, jams_forward = true, lost_seconds_per_byte = 0.000000e+00 : f64, margin = 0.000000e+00 : f64, member_bytes = 0 : i64, microbatches = 4 : i64, most_jammed = 2 : i64, optimizer = 0 : i64, optimizer_seconds = 0.000000e+00 : f64, optimizer_step = 0 : i64, other = 0 : i64, other_calls = 0 : i64, ranks = 2 : i64, reduce_latency = 1.000000e-05 : f64, reduce_seconds_per_byte = 8.000000e-02 : f64, rows = 0 : i64, shards = 0 : i64, spare = 4611686018427387904 : i64, sync = true}, fsdp.off = {"deferred products" = "no weight's gradient in the last layers is a compiled matrix product"}, fsdp.pending = ["insert-reduce-scatters", "place-reshards", "insert-all-reduces", "insert-recomputes", "assign-streams"], fsdp.version = 3 : i64} {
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
      %4 = "fsdp.all_gather"(%2) : (!fsdp.shard) -> !fsdp.gathering
      %5 = "fsdp.wait"(%4) : (!fsdp.gathering) -> !fsdp.whole
      "fsdp.forward"(%5) {layer = "a", live = "100*N/10", member = 0 : i64, peak = "100*N/10", seconds = 1.000000e+00 : f64} : (!fsdp.whole) -> ()
      %6 = "fsdp.all_gather"(%2) : (!fsdp.shard) -> !fsdp.gathering
      %7 = "fsdp.wait"(%6) : (!fsdp.gathering) -> !fsdp.whole
      "fsdp.forward"(%7) {layer = "a", live = "200*N/10", member = 1 : i64, peak = "200*N/10", seconds = 1.000000e+00 : f64} : (!fsdp.whole) -> ()
      %8 = "fsdp.all_gather"(%3) : (!fsdp.shard) -> !fsdp.gathering
      %9 = "fsdp.wait"(%8) : (!fsdp.gathering) -> !fsdp.whole
      "fsdp.forward"(%9) {layer = "b", live = "300*N/10", member = 0 : i64, peak = "300*N/10", seconds = 1.000000e+00 : f64} : (!fsdp.whole) -> ()
      "fsdp.loss"() {live = "300*N/10", member = 0 : i64, peak = "300*N/10"} : () -> ()
      %10 = "fsdp.all_gather"(%3) : (!fsdp.shard) -> !fsdp.gathering
      %11 = "fsdp.wait"(%10) : (!fsdp.gathering) -> !fsdp.whole
      "fsdp.backward"(%11, %3) {layer = "b", live = "200*N/10", member = 0 : i64, operandSegmentSizes = array<i32: 1, 1>, peak = "400*N/10", seconds = 2.000000e+00 : f64} : (!fsdp.whole, !fsdp.shard) -> ()
      %12 = "fsdp.all_gather"(%3) : (!fsdp.shard) -> !fsdp.gathering
      %13 = "fsdp.wait"(%12) : (!fsdp.gathering) -> !fsdp.whole
      "fsdp.forward"(%13) {layer = "b", live = "300*N/10", member = 1 : i64, peak = "300*N/10", seconds = 1.000000e+00 : f64} : (!fsdp.whole) -> ()
      "fsdp.loss"() {live = "300*N/10", member = 1 : i64, peak = "300*N/10"} : () -> ()
      %14 = "fsdp.all_gather"(%3) : (!fsdp.shard) -> !fsdp.gathering
      %15 = "fsdp.wait"(%14) : (!fsdp.gathering) -> !fsdp.whole
      "fsdp.backward"(%15, %3) {layer = "b", live = "200*N/10", member = 1 : i64, operandSegmentSizes = array<i32: 1, 1>, peak = "400*N/10", seconds = 2.000000e+00 : f64} : (!fsdp.whole, !fsdp.shard) -> ()
      %16 = "fsdp.all_gather"(%2) : (!fsdp.shard) -> !fsdp.gathering
      %17 = "fsdp.wait"(%16) : (!fsdp.gathering) -> !fsdp.whole
      "fsdp.backward"(%17, %2) {layer = "a", live = "100*N/10", member = 0 : i64, operandSegmentSizes = array<i32: 1, 1>, peak = "300*N/10", seconds = 2.000000e+00 : f64} : (!fsdp.whole, !fsdp.shard) -> ()
      %18 = "fsdp.all_gather"(%2) : (!fsdp.shard) -> !fsdp.gathering
      %19 = "fsdp.wait"(%18) : (!fsdp.gathering) -> !fsdp.whole
      "fsdp.backward"(%19, %2) {layer = "a", live = "0*N/10", member = 1 : i64, operandSegmentSizes = array<i32: 1, 1>, peak = "200*N/10", seconds = 2.000000e+00 : f64} : (!fsdp.whole, !fsdp.shard) -> ()
    }
    "fsdp.update"(%0, %1) : (!fsdp.shard, !fsdp.shard) -> ()
    return
  }
}
// -----
// After insert-reduce-scatters:
module attributes {fsdp.costs = {all_reduce_latency = 0.000000e+00 : f64, all_reduce_seconds_per_byte = 0.000000e+00 : f64, budget = 900 : i64, copy_seconds_per_byte = 0.000000e+00 : f64, elements = 10 : i64, gather_latency = 1.000000e-05 : f64, gather_seconds_per_byte = 8.000000e-02 : f64, goal = "bytes", gradients = 100 : i64, holding = false, jams_forward = true, lost_seconds_per_byte = 0.000000e+00 : f64, margin = 0.000000e+00 : f64, member_bytes = 0 : i64, microbatches = 4 : i64, most_jammed = 2 : i64, optimizer = 0 : i64, optimizer_seconds = 0.000000e+00 : f64, optimizer_step = 0 : i64, other = 0 : i64, other_calls = 0 : i64, ranks = 2 : i64, reduce_latency = 1.000000e-05 : f64, reduce_seconds_per_byte = 8.000000e-02 : f64, rows = 0 : i64, shards = 0 : i64, spare = 4611686018427387904 : i64, sync = true}, fsdp.off = {"deferred products" = "no weight's gradient in the last layers is a compiled matrix product"}, fsdp.pending = ["place-reshards", "insert-all-reduces", "insert-recomputes", "assign-streams"], fsdp.version = 3 : i64} {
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
      %4 = "fsdp.all_gather"(%2) : (!fsdp.shard) -> !fsdp.gathering
      %5 = "fsdp.wait"(%4) : (!fsdp.gathering) -> !fsdp.whole
      "fsdp.forward"(%5) {layer = "a", live = "100*N/10", member = 0 : i64, peak = "100*N/10", seconds = 1.000000e+00 : f64} : (!fsdp.whole) -> ()
      %6 = "fsdp.all_gather"(%2) : (!fsdp.shard) -> !fsdp.gathering
      %7 = "fsdp.wait"(%6) : (!fsdp.gathering) -> !fsdp.whole
      "fsdp.forward"(%7) {layer = "a", live = "200*N/10", member = 1 : i64, peak = "200*N/10", seconds = 1.000000e+00 : f64} : (!fsdp.whole) -> ()
      %8 = "fsdp.all_gather"(%3) : (!fsdp.shard) -> !fsdp.gathering
      %9 = "fsdp.wait"(%8) : (!fsdp.gathering) -> !fsdp.whole
      "fsdp.forward"(%9) {layer = "b", live = "300*N/10", member = 0 : i64, peak = "300*N/10", seconds = 1.000000e+00 : f64} : (!fsdp.whole) -> ()
      "fsdp.loss"() {live = "300*N/10", member = 0 : i64, peak = "300*N/10"} : () -> ()
      %10 = "fsdp.all_gather"(%3) : (!fsdp.shard) -> !fsdp.gathering
      %11 = "fsdp.wait"(%10) : (!fsdp.gathering) -> !fsdp.whole
      "fsdp.backward"(%11, %3) {layer = "b", live = "200*N/10", member = 0 : i64, operandSegmentSizes = array<i32: 1, 1>, peak = "400*N/10", seconds = 2.000000e+00 : f64} : (!fsdp.whole, !fsdp.shard) -> ()
      %12 = "fsdp.reduce_scatter"(%3) : (!fsdp.shard) -> !fsdp.reducing
      "fsdp.wait"(%12) : (!fsdp.reducing) -> ()
      %13 = "fsdp.all_gather"(%3) : (!fsdp.shard) -> !fsdp.gathering
      %14 = "fsdp.wait"(%13) : (!fsdp.gathering) -> !fsdp.whole
      "fsdp.forward"(%14) {layer = "b", live = "300*N/10", member = 1 : i64, peak = "300*N/10", seconds = 1.000000e+00 : f64} : (!fsdp.whole) -> ()
      "fsdp.loss"() {live = "300*N/10", member = 1 : i64, peak = "300*N/10"} : () -> ()
      %15 = "fsdp.all_gather"(%3) : (!fsdp.shard) -> !fsdp.gathering
      %16 = "fsdp.wait"(%15) : (!fsdp.gathering) -> !fsdp.whole
      "fsdp.backward"(%16, %3) {layer = "b", live = "200*N/10", member = 1 : i64, operandSegmentSizes = array<i32: 1, 1>, peak = "400*N/10", seconds = 2.000000e+00 : f64} : (!fsdp.whole, !fsdp.shard) -> ()
      %17 = "fsdp.reduce_scatter"(%3) : (!fsdp.shard) -> !fsdp.reducing
      "fsdp.wait"(%17) : (!fsdp.reducing) -> ()
      %18 = "fsdp.all_gather"(%2) : (!fsdp.shard) -> !fsdp.gathering
      %19 = "fsdp.wait"(%18) : (!fsdp.gathering) -> !fsdp.whole
      "fsdp.backward"(%19, %2) {layer = "a", live = "100*N/10", member = 0 : i64, operandSegmentSizes = array<i32: 1, 1>, peak = "300*N/10", seconds = 2.000000e+00 : f64} : (!fsdp.whole, !fsdp.shard) -> ()
      %20 = "fsdp.reduce_scatter"(%2) : (!fsdp.shard) -> !fsdp.reducing
      "fsdp.wait"(%20) : (!fsdp.reducing) -> ()
      %21 = "fsdp.all_gather"(%2) : (!fsdp.shard) -> !fsdp.gathering
      %22 = "fsdp.wait"(%21) : (!fsdp.gathering) -> !fsdp.whole
      "fsdp.backward"(%22, %2) {layer = "a", live = "0*N/10", member = 1 : i64, operandSegmentSizes = array<i32: 1, 1>, peak = "200*N/10", seconds = 2.000000e+00 : f64} : (!fsdp.whole, !fsdp.shard) -> ()
      %23 = "fsdp.reduce_scatter"(%2) : (!fsdp.shard) -> !fsdp.reducing
      "fsdp.wait"(%23) : (!fsdp.reducing) -> ()
    }
    "fsdp.update"(%0, %1) : (!fsdp.shard, !fsdp.shard) -> ()
    return
  }
}
// -----
// After plan:
module attributes {fsdp.costs = {all_reduce_latency = 0.000000e+00 : f64, all_reduce_seconds_per_byte = 0.000000e+00 : f64, budget = 900 : i64, copy_seconds_per_byte = 0.000000e+00 : f64, elements = 10 : i64, gather_latency = 1.000000e-05 : f64, gather_seconds_per_byte = 8.000000e-02 : f64, goal = "bytes", gradients = 100 : i64, holding = false, jams_forward = true, lost_seconds_per_byte = 0.000000e+00 : f64, margin = 0.000000e+00 : f64, member_bytes = 0 : i64, microbatches = 4 : i64, most_jammed = 2 : i64, optimizer = 0 : i64, optimizer_seconds = 0.000000e+00 : f64, optimizer_step = 0 : i64, other = 0 : i64, other_calls = 0 : i64, ranks = 2 : i64, reduce_latency = 1.000000e-05 : f64, reduce_seconds_per_byte = 8.000000e-02 : f64, rows = 0 : i64, shards = 0 : i64, spare = 4611686018427387904 : i64, sync = true}, fsdp.forecast = {activations = 400 : i64, budget = 900 : i64, compute_seconds = "6.0*M", parts = {activations = 400 : i64, "communication buffers" = 0 : i64, "gathered weights" = 200 : i64, gradients = 100 : i64, "optimizer state" = 0 : i64, other = 0 : i64, shards = 0 : i64, "whole gradients" = 100 : i64}, peak = 800 : i64, seconds = "52.00008 + 6.0*M", wire = "800 + 0*M"}, fsdp.off = {"deferred products" = "no weight's gradient in the last layers is a compiled matrix product"}, fsdp.pending = ["place-reshards", "insert-all-reduces", "insert-recomputes", "assign-streams"], fsdp.version = 3 : i64} {
  func.func @step(%arg0: index) {
    %c0 = arith.constant 0 : index
    %c1 = arith.constant 1 : index
    %0 = "fsdp.weight"() {bytes = 100 : i64, fqn = "a"} : () -> !fsdp.shard
    %1 = "fsdp.weight"() {bytes = 100 : i64, fqn = "b"} : () -> !fsdp.shard
    %2 = "fsdp.bucket"(%0) {decision = "keep for backward", label = "a", reason = "saves 8e+03 ms of link time"} : (!fsdp.shard) -> !fsdp.shard
    %3 = "fsdp.bucket"(%1) {decision = "keep for backward, reduce after its last use", label = "b", reason = "saves 2.4e+04 ms of link time"} : (!fsdp.shard) -> !fsdp.shard
    %c2 = arith.constant 2 : index
    scf.for %arg1 = %c0 to %arg0 step %c2 {
      "fsdp.microbatch"(%arg1) {jam = 2 : i64} : (index) -> ()
      %4 = "fsdp.all_gather"(%2) : (!fsdp.shard) -> !fsdp.gathering
      %5 = "fsdp.wait"(%4) : (!fsdp.gathering) -> !fsdp.whole
      "fsdp.forward"(%5) {layer = "a", live = "100*N/10", member = 0 : i64, peak = "100*N/10", seconds = 1.000000e+00 : f64} : (!fsdp.whole) -> ()
      %6 = "fsdp.all_gather"(%2) {keep = true} : (!fsdp.shard) -> !fsdp.gathering
      %7 = "fsdp.wait"(%6) : (!fsdp.gathering) -> !fsdp.whole
      "fsdp.forward"(%7) {layer = "a", live = "200*N/10", member = 1 : i64, peak = "200*N/10", seconds = 1.000000e+00 : f64} : (!fsdp.whole) -> ()
      %8 = "fsdp.all_gather"(%3) {ahead = 2 : i64} : (!fsdp.shard) -> !fsdp.gathering
      %9 = "fsdp.wait"(%8) : (!fsdp.gathering) -> !fsdp.whole
      "fsdp.forward"(%9) {layer = "b", live = "300*N/10", member = 0 : i64, peak = "300*N/10", seconds = 1.000000e+00 : f64} : (!fsdp.whole) -> ()
      "fsdp.loss"() {live = "300*N/10", member = 0 : i64, peak = "300*N/10"} : () -> ()
      %10 = "fsdp.all_gather"(%3) {keep = true} : (!fsdp.shard) -> !fsdp.gathering
      %11 = "fsdp.wait"(%10) : (!fsdp.gathering) -> !fsdp.whole
      "fsdp.backward"(%11, %3) {layer = "b", live = "200*N/10", member = 0 : i64, operandSegmentSizes = array<i32: 1, 1>, peak = "400*N/10", seconds = 2.000000e+00 : f64} : (!fsdp.whole, !fsdp.shard) -> ()
      %12 = "fsdp.reduce_scatter"(%3) {sink = true} : (!fsdp.shard) -> !fsdp.reducing
      "fsdp.wait"(%12) : (!fsdp.reducing) -> ()
      %13 = "fsdp.all_gather"(%3) {keep = true} : (!fsdp.shard) -> !fsdp.gathering
      %14 = "fsdp.wait"(%13) : (!fsdp.gathering) -> !fsdp.whole
      "fsdp.forward"(%14) {layer = "b", live = "300*N/10", member = 1 : i64, peak = "300*N/10", seconds = 1.000000e+00 : f64} : (!fsdp.whole) -> ()
      "fsdp.loss"() {live = "300*N/10", member = 1 : i64, peak = "300*N/10"} : () -> ()
      %15 = "fsdp.all_gather"(%3) {keep = true} : (!fsdp.shard) -> !fsdp.gathering
      %16 = "fsdp.wait"(%15) : (!fsdp.gathering) -> !fsdp.whole
      "fsdp.backward"(%16, %3) {layer = "b", live = "200*N/10", member = 1 : i64, operandSegmentSizes = array<i32: 1, 1>, peak = "400*N/10", seconds = 2.000000e+00 : f64} : (!fsdp.whole, !fsdp.shard) -> ()
      %17 = "fsdp.reduce_scatter"(%3) {behind = 2 : i64} : (!fsdp.shard) -> !fsdp.reducing
      "fsdp.wait"(%17) : (!fsdp.reducing) -> ()
      %18 = "fsdp.all_gather"(%2) {keep = true} : (!fsdp.shard) -> !fsdp.gathering
      %19 = "fsdp.wait"(%18) : (!fsdp.gathering) -> !fsdp.whole
      "fsdp.backward"(%19, %2) {layer = "a", live = "100*N/10", member = 0 : i64, operandSegmentSizes = array<i32: 1, 1>, peak = "300*N/10", seconds = 2.000000e+00 : f64} : (!fsdp.whole, !fsdp.shard) -> ()
      %20 = "fsdp.reduce_scatter"(%2) {sink = true} : (!fsdp.shard) -> !fsdp.reducing
      "fsdp.wait"(%20) : (!fsdp.reducing) -> ()
      %21 = "fsdp.all_gather"(%2) {keep = true} : (!fsdp.shard) -> !fsdp.gathering
      %22 = "fsdp.wait"(%21) : (!fsdp.gathering) -> !fsdp.whole
      "fsdp.backward"(%22, %2) {layer = "a", live = "0*N/10", member = 1 : i64, operandSegmentSizes = array<i32: 1, 1>, peak = "200*N/10", seconds = 2.000000e+00 : f64} : (!fsdp.whole, !fsdp.shard) -> ()
      %23 = "fsdp.reduce_scatter"(%2) : (!fsdp.shard) -> !fsdp.reducing
      "fsdp.wait"(%23) : (!fsdp.reducing) -> ()
    }
    "fsdp.update"(%0, %1) : (!fsdp.shard, !fsdp.shard) -> ()
    return
  }
}
// -----
// After keep-weights:
module attributes {fsdp.costs = {all_reduce_latency = 0.000000e+00 : f64, all_reduce_seconds_per_byte = 0.000000e+00 : f64, budget = 900 : i64, copy_seconds_per_byte = 0.000000e+00 : f64, elements = 10 : i64, gather_latency = 1.000000e-05 : f64, gather_seconds_per_byte = 8.000000e-02 : f64, goal = "bytes", gradients = 100 : i64, holding = false, jams_forward = true, lost_seconds_per_byte = 0.000000e+00 : f64, margin = 0.000000e+00 : f64, member_bytes = 0 : i64, microbatches = 4 : i64, most_jammed = 2 : i64, optimizer = 0 : i64, optimizer_seconds = 0.000000e+00 : f64, optimizer_step = 0 : i64, other = 0 : i64, other_calls = 0 : i64, ranks = 2 : i64, reduce_latency = 1.000000e-05 : f64, reduce_seconds_per_byte = 8.000000e-02 : f64, rows = 0 : i64, shards = 0 : i64, spare = 4611686018427387904 : i64, sync = true}, fsdp.forecast = {activations = 400 : i64, budget = 900 : i64, compute_seconds = "6.0*M", parts = {activations = 400 : i64, "communication buffers" = 0 : i64, "gathered weights" = 200 : i64, gradients = 100 : i64, "optimizer state" = 0 : i64, other = 0 : i64, shards = 0 : i64, "whole gradients" = 100 : i64}, peak = 800 : i64, seconds = "52.00008 + 6.0*M", wire = "800 + 0*M"}, fsdp.off = {"deferred products" = "no weight's gradient in the last layers is a compiled matrix product"}, fsdp.pending = ["place-reshards", "insert-all-reduces", "insert-recomputes", "assign-streams"], fsdp.version = 3 : i64} {
  func.func @step(%arg0: index) {
    %c0 = arith.constant 0 : index
    %c1 = arith.constant 1 : index
    %0 = "fsdp.weight"() {bytes = 100 : i64, fqn = "a"} : () -> !fsdp.shard
    %1 = "fsdp.weight"() {bytes = 100 : i64, fqn = "b"} : () -> !fsdp.shard
    %2 = "fsdp.bucket"(%0) {decision = "keep for backward", label = "a", reason = "saves 8e+03 ms of link time"} : (!fsdp.shard) -> !fsdp.shard
    %3 = "fsdp.bucket"(%1) {decision = "keep for backward, reduce after its last use", label = "b", reason = "saves 2.4e+04 ms of link time"} : (!fsdp.shard) -> !fsdp.shard
    %c2 = arith.constant 2 : index
    scf.for %arg1 = %c0 to %arg0 step %c2 {
      "fsdp.microbatch"(%arg1) {jam = 2 : i64} : (index) -> ()
      %4 = "fsdp.all_gather"(%2) : (!fsdp.shard) -> !fsdp.gathering
      %5 = "fsdp.wait"(%4) : (!fsdp.gathering) -> !fsdp.whole
      "fsdp.forward"(%5) {layer = "a", live = "100*N/10", member = 0 : i64, peak = "100*N/10", seconds = 1.000000e+00 : f64} : (!fsdp.whole) -> ()
      "fsdp.forward"(%5) {layer = "a", live = "200*N/10", member = 1 : i64, peak = "200*N/10", seconds = 1.000000e+00 : f64} : (!fsdp.whole) -> ()
      %6 = "fsdp.all_gather"(%3) {ahead = 2 : i64} : (!fsdp.shard) -> !fsdp.gathering
      %7 = "fsdp.wait"(%6) : (!fsdp.gathering) -> !fsdp.whole
      "fsdp.forward"(%7) {layer = "b", live = "300*N/10", member = 0 : i64, peak = "300*N/10", seconds = 1.000000e+00 : f64} : (!fsdp.whole) -> ()
      "fsdp.loss"() {live = "300*N/10", member = 0 : i64, peak = "300*N/10"} : () -> ()
      "fsdp.backward"(%7, %3) {layer = "b", live = "200*N/10", member = 0 : i64, operandSegmentSizes = array<i32: 1, 1>, peak = "400*N/10", seconds = 2.000000e+00 : f64} : (!fsdp.whole, !fsdp.shard) -> ()
      %8 = "fsdp.reduce_scatter"(%3) {sink = true} : (!fsdp.shard) -> !fsdp.reducing
      "fsdp.wait"(%8) : (!fsdp.reducing) -> ()
      "fsdp.forward"(%7) {layer = "b", live = "300*N/10", member = 1 : i64, peak = "300*N/10", seconds = 1.000000e+00 : f64} : (!fsdp.whole) -> ()
      "fsdp.loss"() {live = "300*N/10", member = 1 : i64, peak = "300*N/10"} : () -> ()
      "fsdp.backward"(%7, %3) {layer = "b", live = "200*N/10", member = 1 : i64, operandSegmentSizes = array<i32: 1, 1>, peak = "400*N/10", seconds = 2.000000e+00 : f64} : (!fsdp.whole, !fsdp.shard) -> ()
      %9 = "fsdp.reduce_scatter"(%3) {behind = 2 : i64} : (!fsdp.shard) -> !fsdp.reducing
      "fsdp.wait"(%9) : (!fsdp.reducing) -> ()
      "fsdp.backward"(%5, %2) {layer = "a", live = "100*N/10", member = 0 : i64, operandSegmentSizes = array<i32: 1, 1>, peak = "300*N/10", seconds = 2.000000e+00 : f64} : (!fsdp.whole, !fsdp.shard) -> ()
      %10 = "fsdp.reduce_scatter"(%2) {sink = true} : (!fsdp.shard) -> !fsdp.reducing
      "fsdp.wait"(%10) : (!fsdp.reducing) -> ()
      "fsdp.backward"(%5, %2) {layer = "a", live = "0*N/10", member = 1 : i64, operandSegmentSizes = array<i32: 1, 1>, peak = "200*N/10", seconds = 2.000000e+00 : f64} : (!fsdp.whole, !fsdp.shard) -> ()
      %11 = "fsdp.reduce_scatter"(%2) : (!fsdp.shard) -> !fsdp.reducing
      "fsdp.wait"(%11) : (!fsdp.reducing) -> ()
    }
    "fsdp.update"(%0, %1) : (!fsdp.shard, !fsdp.shard) -> ()
    return
  }
}
// -----
// After hoist-gathers: no change.
// -----
// After sink-reduce-scatters:
module attributes {fsdp.costs = {all_reduce_latency = 0.000000e+00 : f64, all_reduce_seconds_per_byte = 0.000000e+00 : f64, budget = 900 : i64, copy_seconds_per_byte = 0.000000e+00 : f64, elements = 10 : i64, gather_latency = 1.000000e-05 : f64, gather_seconds_per_byte = 8.000000e-02 : f64, goal = "bytes", gradients = 100 : i64, holding = false, jams_forward = true, lost_seconds_per_byte = 0.000000e+00 : f64, margin = 0.000000e+00 : f64, member_bytes = 0 : i64, microbatches = 4 : i64, most_jammed = 2 : i64, optimizer = 0 : i64, optimizer_seconds = 0.000000e+00 : f64, optimizer_step = 0 : i64, other = 0 : i64, other_calls = 0 : i64, ranks = 2 : i64, reduce_latency = 1.000000e-05 : f64, reduce_seconds_per_byte = 8.000000e-02 : f64, rows = 0 : i64, shards = 0 : i64, spare = 4611686018427387904 : i64, sync = true}, fsdp.forecast = {activations = 400 : i64, budget = 900 : i64, compute_seconds = "6.0*M", parts = {activations = 400 : i64, "communication buffers" = 0 : i64, "gathered weights" = 200 : i64, gradients = 100 : i64, "optimizer state" = 0 : i64, other = 0 : i64, shards = 0 : i64, "whole gradients" = 100 : i64}, peak = 800 : i64, seconds = "52.00008 + 6.0*M", wire = "800 + 0*M"}, fsdp.off = {"deferred products" = "no weight's gradient in the last layers is a compiled matrix product"}, fsdp.pending = ["place-reshards", "insert-all-reduces", "insert-recomputes", "assign-streams"], fsdp.version = 3 : i64} {
  func.func @step(%arg0: index) {
    %c0 = arith.constant 0 : index
    %c1 = arith.constant 1 : index
    %0 = "fsdp.weight"() {bytes = 100 : i64, fqn = "a"} : () -> !fsdp.shard
    %1 = "fsdp.weight"() {bytes = 100 : i64, fqn = "b"} : () -> !fsdp.shard
    %2 = "fsdp.bucket"(%0) {decision = "keep for backward", label = "a", reason = "saves 8e+03 ms of link time"} : (!fsdp.shard) -> !fsdp.shard
    %3 = "fsdp.bucket"(%1) {decision = "keep for backward, reduce after its last use", label = "b", reason = "saves 2.4e+04 ms of link time"} : (!fsdp.shard) -> !fsdp.shard
    %c2 = arith.constant 2 : index
    scf.for %arg1 = %c0 to %arg0 step %c2 {
      "fsdp.microbatch"(%arg1) {jam = 2 : i64} : (index) -> ()
      %4 = "fsdp.all_gather"(%2) : (!fsdp.shard) -> !fsdp.gathering
      %5 = "fsdp.wait"(%4) : (!fsdp.gathering) -> !fsdp.whole
      "fsdp.forward"(%5) {layer = "a", live = "100*N/10", member = 0 : i64, peak = "100*N/10", seconds = 1.000000e+00 : f64} : (!fsdp.whole) -> ()
      "fsdp.forward"(%5) {layer = "a", live = "200*N/10", member = 1 : i64, peak = "200*N/10", seconds = 1.000000e+00 : f64} : (!fsdp.whole) -> ()
      %6 = "fsdp.all_gather"(%3) {ahead = 2 : i64} : (!fsdp.shard) -> !fsdp.gathering
      %7 = "fsdp.wait"(%6) : (!fsdp.gathering) -> !fsdp.whole
      "fsdp.forward"(%7) {layer = "b", live = "300*N/10", member = 0 : i64, peak = "300*N/10", seconds = 1.000000e+00 : f64} : (!fsdp.whole) -> ()
      "fsdp.loss"() {live = "300*N/10", member = 0 : i64, peak = "300*N/10"} : () -> ()
      "fsdp.backward"(%7, %3) {layer = "b", live = "200*N/10", member = 0 : i64, operandSegmentSizes = array<i32: 1, 1>, peak = "400*N/10", seconds = 2.000000e+00 : f64} : (!fsdp.whole, !fsdp.shard) -> ()
      "fsdp.forward"(%7) {layer = "b", live = "300*N/10", member = 1 : i64, peak = "300*N/10", seconds = 1.000000e+00 : f64} : (!fsdp.whole) -> ()
      "fsdp.loss"() {live = "300*N/10", member = 1 : i64, peak = "300*N/10"} : () -> ()
      "fsdp.backward"(%7, %3) {layer = "b", live = "200*N/10", member = 1 : i64, operandSegmentSizes = array<i32: 1, 1>, peak = "400*N/10", seconds = 2.000000e+00 : f64} : (!fsdp.whole, !fsdp.shard) -> ()
      %8 = "fsdp.reduce_scatter"(%3) {behind = 2 : i64} : (!fsdp.shard) -> !fsdp.reducing
      "fsdp.wait"(%8) : (!fsdp.reducing) -> ()
      "fsdp.backward"(%5, %2) {layer = "a", live = "100*N/10", member = 0 : i64, operandSegmentSizes = array<i32: 1, 1>, peak = "300*N/10", seconds = 2.000000e+00 : f64} : (!fsdp.whole, !fsdp.shard) -> ()
      "fsdp.backward"(%5, %2) {layer = "a", live = "0*N/10", member = 1 : i64, operandSegmentSizes = array<i32: 1, 1>, peak = "200*N/10", seconds = 2.000000e+00 : f64} : (!fsdp.whole, !fsdp.shard) -> ()
      %9 = "fsdp.reduce_scatter"(%2) : (!fsdp.shard) -> !fsdp.reducing
      "fsdp.wait"(%9) : (!fsdp.reducing) -> ()
    }
    "fsdp.update"(%0, %1) : (!fsdp.shard, !fsdp.shard) -> ()
    return
  }
}
// -----
// After place-reshards:
module attributes {fsdp.costs = {all_reduce_latency = 0.000000e+00 : f64, all_reduce_seconds_per_byte = 0.000000e+00 : f64, budget = 900 : i64, copy_seconds_per_byte = 0.000000e+00 : f64, elements = 10 : i64, gather_latency = 1.000000e-05 : f64, gather_seconds_per_byte = 8.000000e-02 : f64, goal = "bytes", gradients = 100 : i64, holding = false, jams_forward = true, lost_seconds_per_byte = 0.000000e+00 : f64, margin = 0.000000e+00 : f64, member_bytes = 0 : i64, microbatches = 4 : i64, most_jammed = 2 : i64, optimizer = 0 : i64, optimizer_seconds = 0.000000e+00 : f64, optimizer_step = 0 : i64, other = 0 : i64, other_calls = 0 : i64, ranks = 2 : i64, reduce_latency = 1.000000e-05 : f64, reduce_seconds_per_byte = 8.000000e-02 : f64, rows = 0 : i64, shards = 0 : i64, spare = 4611686018427387904 : i64, sync = true}, fsdp.forecast = {activations = 400 : i64, budget = 900 : i64, compute_seconds = "6.0*M", parts = {activations = 400 : i64, "communication buffers" = 0 : i64, "gathered weights" = 200 : i64, gradients = 100 : i64, "optimizer state" = 0 : i64, other = 0 : i64, shards = 0 : i64, "whole gradients" = 100 : i64}, peak = 800 : i64, seconds = "52.00008 + 6.0*M", wire = "800 + 0*M"}, fsdp.off = {"deferred products" = "no weight's gradient in the last layers is a compiled matrix product"}, fsdp.pending = ["insert-all-reduces", "insert-recomputes", "assign-streams"], fsdp.version = 3 : i64} {
  func.func @step(%arg0: index) {
    %c0 = arith.constant 0 : index
    %c1 = arith.constant 1 : index
    %0 = "fsdp.weight"() {bytes = 100 : i64, fqn = "a"} : () -> !fsdp.shard
    %1 = "fsdp.weight"() {bytes = 100 : i64, fqn = "b"} : () -> !fsdp.shard
    %2 = "fsdp.bucket"(%0) {decision = "keep for backward", label = "a", reason = "saves 8e+03 ms of link time"} : (!fsdp.shard) -> !fsdp.shard
    %3 = "fsdp.bucket"(%1) {decision = "keep for backward, reduce after its last use", label = "b", reason = "saves 2.4e+04 ms of link time"} : (!fsdp.shard) -> !fsdp.shard
    %c2 = arith.constant 2 : index
    scf.for %arg1 = %c0 to %arg0 step %c2 {
      "fsdp.microbatch"(%arg1) {jam = 2 : i64} : (index) -> ()
      %4 = "fsdp.all_gather"(%2) : (!fsdp.shard) -> !fsdp.gathering
      %5 = "fsdp.wait"(%4) : (!fsdp.gathering) -> !fsdp.whole
      "fsdp.forward"(%5) {layer = "a", live = "100*N/10", member = 0 : i64, peak = "100*N/10", seconds = 1.000000e+00 : f64} : (!fsdp.whole) -> ()
      "fsdp.forward"(%5) {layer = "a", live = "200*N/10", member = 1 : i64, peak = "200*N/10", seconds = 1.000000e+00 : f64} : (!fsdp.whole) -> ()
      %6 = "fsdp.all_gather"(%3) {ahead = 2 : i64} : (!fsdp.shard) -> !fsdp.gathering
      %7 = "fsdp.wait"(%6) : (!fsdp.gathering) -> !fsdp.whole
      "fsdp.forward"(%7) {layer = "b", live = "300*N/10", member = 0 : i64, peak = "300*N/10", seconds = 1.000000e+00 : f64} : (!fsdp.whole) -> ()
      "fsdp.loss"() {live = "300*N/10", member = 0 : i64, peak = "300*N/10"} : () -> ()
      "fsdp.backward"(%7, %3) {layer = "b", live = "200*N/10", member = 0 : i64, operandSegmentSizes = array<i32: 1, 1>, peak = "400*N/10", seconds = 2.000000e+00 : f64} : (!fsdp.whole, !fsdp.shard) -> ()
      "fsdp.forward"(%7) {layer = "b", live = "300*N/10", member = 1 : i64, peak = "300*N/10", seconds = 1.000000e+00 : f64} : (!fsdp.whole) -> ()
      "fsdp.loss"() {live = "300*N/10", member = 1 : i64, peak = "300*N/10"} : () -> ()
      "fsdp.backward"(%7, %3) {layer = "b", live = "200*N/10", member = 1 : i64, operandSegmentSizes = array<i32: 1, 1>, peak = "400*N/10", seconds = 2.000000e+00 : f64} : (!fsdp.whole, !fsdp.shard) -> ()
      "fsdp.reshard"(%7) : (!fsdp.whole) -> ()
      %8 = "fsdp.reduce_scatter"(%3) {behind = 2 : i64} : (!fsdp.shard) -> !fsdp.reducing
      "fsdp.wait"(%8) : (!fsdp.reducing) -> ()
      "fsdp.backward"(%5, %2) {layer = "a", live = "100*N/10", member = 0 : i64, operandSegmentSizes = array<i32: 1, 1>, peak = "300*N/10", seconds = 2.000000e+00 : f64} : (!fsdp.whole, !fsdp.shard) -> ()
      "fsdp.backward"(%5, %2) {layer = "a", live = "0*N/10", member = 1 : i64, operandSegmentSizes = array<i32: 1, 1>, peak = "200*N/10", seconds = 2.000000e+00 : f64} : (!fsdp.whole, !fsdp.shard) -> ()
      "fsdp.reshard"(%5) : (!fsdp.whole) -> ()
      %9 = "fsdp.reduce_scatter"(%2) : (!fsdp.shard) -> !fsdp.reducing
      "fsdp.wait"(%9) : (!fsdp.reducing) -> ()
    }
    "fsdp.update"(%0, %1) : (!fsdp.shard, !fsdp.shard) -> ()
    return
  }
}
// -----
// After prefetch:
module attributes {fsdp.costs = {all_reduce_latency = 0.000000e+00 : f64, all_reduce_seconds_per_byte = 0.000000e+00 : f64, budget = 900 : i64, copy_seconds_per_byte = 0.000000e+00 : f64, elements = 10 : i64, gather_latency = 1.000000e-05 : f64, gather_seconds_per_byte = 8.000000e-02 : f64, goal = "bytes", gradients = 100 : i64, holding = false, jams_forward = true, lost_seconds_per_byte = 0.000000e+00 : f64, margin = 0.000000e+00 : f64, member_bytes = 0 : i64, microbatches = 4 : i64, most_jammed = 2 : i64, optimizer = 0 : i64, optimizer_seconds = 0.000000e+00 : f64, optimizer_step = 0 : i64, other = 0 : i64, other_calls = 0 : i64, ranks = 2 : i64, reduce_latency = 1.000000e-05 : f64, reduce_seconds_per_byte = 8.000000e-02 : f64, rows = 0 : i64, shards = 0 : i64, spare = 4611686018427387904 : i64, sync = true}, fsdp.forecast = {activations = 400 : i64, budget = 900 : i64, compute_seconds = "6.0*M", parts = {activations = 400 : i64, "communication buffers" = 0 : i64, "gathered weights" = 200 : i64, gradients = 100 : i64, "optimizer state" = 0 : i64, other = 0 : i64, shards = 0 : i64, "whole gradients" = 100 : i64}, peak = 800 : i64, seconds = "52.00008 + 6.0*M", wire = "800 + 0*M"}, fsdp.off = {"deferred products" = "no weight's gradient in the last layers is a compiled matrix product"}, fsdp.pending = ["insert-all-reduces", "insert-recomputes", "assign-streams"], fsdp.version = 3 : i64} {
  func.func @step(%arg0: index) {
    %c0 = arith.constant 0 : index
    %c1 = arith.constant 1 : index
    %0 = "fsdp.weight"() {bytes = 100 : i64, fqn = "a"} : () -> !fsdp.shard
    %1 = "fsdp.weight"() {bytes = 100 : i64, fqn = "b"} : () -> !fsdp.shard
    %2 = "fsdp.bucket"(%0) {decision = "keep for backward", label = "a", reason = "saves 8e+03 ms of link time"} : (!fsdp.shard) -> !fsdp.shard
    %3 = "fsdp.bucket"(%1) {decision = "keep for backward, reduce after its last use", label = "b", reason = "saves 2.4e+04 ms of link time"} : (!fsdp.shard) -> !fsdp.shard
    %c2 = arith.constant 2 : index
    scf.for %arg1 = %c0 to %arg0 step %c2 {
      "fsdp.microbatch"(%arg1) {jam = 2 : i64} : (index) -> ()
      %4 = "fsdp.all_gather"(%2) : (!fsdp.shard) -> !fsdp.gathering
      %5 = "fsdp.all_gather"(%3) : (!fsdp.shard) -> !fsdp.gathering
      %6 = "fsdp.wait"(%4) : (!fsdp.gathering) -> !fsdp.whole
      "fsdp.forward"(%6) {layer = "a", live = "100*N/10", member = 0 : i64, peak = "100*N/10", seconds = 1.000000e+00 : f64} : (!fsdp.whole) -> ()
      "fsdp.forward"(%6) {layer = "a", live = "200*N/10", member = 1 : i64, peak = "200*N/10", seconds = 1.000000e+00 : f64} : (!fsdp.whole) -> ()
      %7 = "fsdp.wait"(%5) : (!fsdp.gathering) -> !fsdp.whole
      "fsdp.forward"(%7) {layer = "b", live = "300*N/10", member = 0 : i64, peak = "300*N/10", seconds = 1.000000e+00 : f64} : (!fsdp.whole) -> ()
      "fsdp.loss"() {live = "300*N/10", member = 0 : i64, peak = "300*N/10"} : () -> ()
      "fsdp.backward"(%7, %3) {layer = "b", live = "200*N/10", member = 0 : i64, operandSegmentSizes = array<i32: 1, 1>, peak = "400*N/10", seconds = 2.000000e+00 : f64} : (!fsdp.whole, !fsdp.shard) -> ()
      "fsdp.forward"(%7) {layer = "b", live = "300*N/10", member = 1 : i64, peak = "300*N/10", seconds = 1.000000e+00 : f64} : (!fsdp.whole) -> ()
      "fsdp.loss"() {live = "300*N/10", member = 1 : i64, peak = "300*N/10"} : () -> ()
      "fsdp.backward"(%7, %3) {layer = "b", live = "200*N/10", member = 1 : i64, operandSegmentSizes = array<i32: 1, 1>, peak = "400*N/10", seconds = 2.000000e+00 : f64} : (!fsdp.whole, !fsdp.shard) -> ()
      "fsdp.reshard"(%7) : (!fsdp.whole) -> ()
      %8 = "fsdp.reduce_scatter"(%3) {behind = 2 : i64} : (!fsdp.shard) -> !fsdp.reducing
      "fsdp.wait"(%8) : (!fsdp.reducing) -> ()
      "fsdp.backward"(%6, %2) {layer = "a", live = "100*N/10", member = 0 : i64, operandSegmentSizes = array<i32: 1, 1>, peak = "300*N/10", seconds = 2.000000e+00 : f64} : (!fsdp.whole, !fsdp.shard) -> ()
      "fsdp.backward"(%6, %2) {layer = "a", live = "0*N/10", member = 1 : i64, operandSegmentSizes = array<i32: 1, 1>, peak = "200*N/10", seconds = 2.000000e+00 : f64} : (!fsdp.whole, !fsdp.shard) -> ()
      "fsdp.reshard"(%6) : (!fsdp.whole) -> ()
      %9 = "fsdp.reduce_scatter"(%2) : (!fsdp.shard) -> !fsdp.reducing
      "fsdp.wait"(%9) : (!fsdp.reducing) -> ()
    }
    "fsdp.update"(%0, %1) : (!fsdp.shard, !fsdp.shard) -> ()
    return
  }
}
// -----
// After overlap-reductions:
module attributes {fsdp.costs = {all_reduce_latency = 0.000000e+00 : f64, all_reduce_seconds_per_byte = 0.000000e+00 : f64, budget = 900 : i64, copy_seconds_per_byte = 0.000000e+00 : f64, elements = 10 : i64, gather_latency = 1.000000e-05 : f64, gather_seconds_per_byte = 8.000000e-02 : f64, goal = "bytes", gradients = 100 : i64, holding = false, jams_forward = true, lost_seconds_per_byte = 0.000000e+00 : f64, margin = 0.000000e+00 : f64, member_bytes = 0 : i64, microbatches = 4 : i64, most_jammed = 2 : i64, optimizer = 0 : i64, optimizer_seconds = 0.000000e+00 : f64, optimizer_step = 0 : i64, other = 0 : i64, other_calls = 0 : i64, ranks = 2 : i64, reduce_latency = 1.000000e-05 : f64, reduce_seconds_per_byte = 8.000000e-02 : f64, rows = 0 : i64, shards = 0 : i64, spare = 4611686018427387904 : i64, sync = true}, fsdp.forecast = {activations = 400 : i64, budget = 900 : i64, compute_seconds = "6.0*M", parts = {activations = 400 : i64, "communication buffers" = 0 : i64, "gathered weights" = 200 : i64, gradients = 100 : i64, "optimizer state" = 0 : i64, other = 0 : i64, shards = 0 : i64, "whole gradients" = 100 : i64}, peak = 800 : i64, seconds = "52.00008 + 6.0*M", wire = "800 + 0*M"}, fsdp.off = {"deferred products" = "no weight's gradient in the last layers is a compiled matrix product"}, fsdp.pending = ["insert-all-reduces", "insert-recomputes", "assign-streams"], fsdp.version = 3 : i64} {
  func.func @step(%arg0: index) {
    %c0 = arith.constant 0 : index
    %c1 = arith.constant 1 : index
    %0 = "fsdp.weight"() {bytes = 100 : i64, fqn = "a"} : () -> !fsdp.shard
    %1 = "fsdp.weight"() {bytes = 100 : i64, fqn = "b"} : () -> !fsdp.shard
    %2 = "fsdp.bucket"(%0) {decision = "keep for backward", label = "a", reason = "saves 8e+03 ms of link time"} : (!fsdp.shard) -> !fsdp.shard
    %3 = "fsdp.bucket"(%1) {decision = "keep for backward, reduce after its last use", label = "b", reason = "saves 2.4e+04 ms of link time"} : (!fsdp.shard) -> !fsdp.shard
    %c2 = arith.constant 2 : index
    scf.for %arg1 = %c0 to %arg0 step %c2 {
      "fsdp.microbatch"(%arg1) {jam = 2 : i64} : (index) -> ()
      %4 = "fsdp.all_gather"(%2) : (!fsdp.shard) -> !fsdp.gathering
      %5 = "fsdp.all_gather"(%3) : (!fsdp.shard) -> !fsdp.gathering
      %6 = "fsdp.wait"(%4) : (!fsdp.gathering) -> !fsdp.whole
      "fsdp.forward"(%6) {layer = "a", live = "100*N/10", member = 0 : i64, peak = "100*N/10", seconds = 1.000000e+00 : f64} : (!fsdp.whole) -> ()
      "fsdp.forward"(%6) {layer = "a", live = "200*N/10", member = 1 : i64, peak = "200*N/10", seconds = 1.000000e+00 : f64} : (!fsdp.whole) -> ()
      %7 = "fsdp.wait"(%5) : (!fsdp.gathering) -> !fsdp.whole
      "fsdp.forward"(%7) {layer = "b", live = "300*N/10", member = 0 : i64, peak = "300*N/10", seconds = 1.000000e+00 : f64} : (!fsdp.whole) -> ()
      "fsdp.loss"() {live = "300*N/10", member = 0 : i64, peak = "300*N/10"} : () -> ()
      "fsdp.backward"(%7, %3) {layer = "b", live = "200*N/10", member = 0 : i64, operandSegmentSizes = array<i32: 1, 1>, peak = "400*N/10", seconds = 2.000000e+00 : f64} : (!fsdp.whole, !fsdp.shard) -> ()
      "fsdp.forward"(%7) {layer = "b", live = "300*N/10", member = 1 : i64, peak = "300*N/10", seconds = 1.000000e+00 : f64} : (!fsdp.whole) -> ()
      "fsdp.loss"() {live = "300*N/10", member = 1 : i64, peak = "300*N/10"} : () -> ()
      "fsdp.backward"(%7, %3) {layer = "b", live = "200*N/10", member = 1 : i64, operandSegmentSizes = array<i32: 1, 1>, peak = "400*N/10", seconds = 2.000000e+00 : f64} : (!fsdp.whole, !fsdp.shard) -> ()
      "fsdp.reshard"(%7) : (!fsdp.whole) -> ()
      %8 = "fsdp.reduce_scatter"(%3) : (!fsdp.shard) -> !fsdp.reducing
      "fsdp.backward"(%6, %2) {layer = "a", live = "100*N/10", member = 0 : i64, operandSegmentSizes = array<i32: 1, 1>, peak = "300*N/10", seconds = 2.000000e+00 : f64} : (!fsdp.whole, !fsdp.shard) -> ()
      "fsdp.backward"(%6, %2) {layer = "a", live = "0*N/10", member = 1 : i64, operandSegmentSizes = array<i32: 1, 1>, peak = "200*N/10", seconds = 2.000000e+00 : f64} : (!fsdp.whole, !fsdp.shard) -> ()
      "fsdp.reshard"(%6) : (!fsdp.whole) -> ()
      %9 = "fsdp.reduce_scatter"(%2) : (!fsdp.shard) -> !fsdp.reducing
      "fsdp.wait"(%8) : (!fsdp.reducing) -> ()
      "fsdp.wait"(%9) : (!fsdp.reducing) -> ()
    }
    "fsdp.update"(%0, %1) : (!fsdp.shard, !fsdp.shard) -> ()
    return
  }
}
// -----
// After insert-all-reduces:
module attributes {fsdp.costs = {all_reduce_latency = 0.000000e+00 : f64, all_reduce_seconds_per_byte = 0.000000e+00 : f64, budget = 900 : i64, copy_seconds_per_byte = 0.000000e+00 : f64, elements = 10 : i64, gather_latency = 1.000000e-05 : f64, gather_seconds_per_byte = 8.000000e-02 : f64, goal = "bytes", gradients = 100 : i64, holding = false, jams_forward = true, lost_seconds_per_byte = 0.000000e+00 : f64, margin = 0.000000e+00 : f64, member_bytes = 0 : i64, microbatches = 4 : i64, most_jammed = 2 : i64, optimizer = 0 : i64, optimizer_seconds = 0.000000e+00 : f64, optimizer_step = 0 : i64, other = 0 : i64, other_calls = 0 : i64, ranks = 2 : i64, reduce_latency = 1.000000e-05 : f64, reduce_seconds_per_byte = 8.000000e-02 : f64, rows = 0 : i64, shards = 0 : i64, spare = 4611686018427387904 : i64, sync = true}, fsdp.forecast = {activations = 400 : i64, budget = 900 : i64, compute_seconds = "6.0*M", parts = {activations = 400 : i64, "communication buffers" = 0 : i64, "gathered weights" = 200 : i64, gradients = 100 : i64, "optimizer state" = 0 : i64, other = 0 : i64, shards = 0 : i64, "whole gradients" = 100 : i64}, peak = 800 : i64, seconds = "52.00008 + 6.0*M", wire = "800 + 0*M"}, fsdp.off = {"deferred products" = "no weight's gradient in the last layers is a compiled matrix product"}, fsdp.pending = ["insert-recomputes", "assign-streams"], fsdp.version = 3 : i64} {
  func.func @step(%arg0: index) {
    %c0 = arith.constant 0 : index
    %c1 = arith.constant 1 : index
    %0 = "fsdp.weight"() {bytes = 100 : i64, fqn = "a"} : () -> !fsdp.shard
    %1 = "fsdp.weight"() {bytes = 100 : i64, fqn = "b"} : () -> !fsdp.shard
    %2 = "fsdp.bucket"(%0) {decision = "keep for backward", label = "a", reason = "saves 8e+03 ms of link time"} : (!fsdp.shard) -> !fsdp.shard
    %3 = "fsdp.bucket"(%1) {decision = "keep for backward, reduce after its last use", label = "b", reason = "saves 2.4e+04 ms of link time"} : (!fsdp.shard) -> !fsdp.shard
    %c2 = arith.constant 2 : index
    scf.for %arg1 = %c0 to %arg0 step %c2 {
      "fsdp.microbatch"(%arg1) {jam = 2 : i64} : (index) -> ()
      %4 = "fsdp.all_gather"(%2) : (!fsdp.shard) -> !fsdp.gathering
      %5 = "fsdp.all_gather"(%3) : (!fsdp.shard) -> !fsdp.gathering
      %6 = "fsdp.wait"(%4) : (!fsdp.gathering) -> !fsdp.whole
      "fsdp.forward"(%6) {layer = "a", live = "100*N/10", member = 0 : i64, peak = "100*N/10", seconds = 1.000000e+00 : f64} : (!fsdp.whole) -> ()
      "fsdp.forward"(%6) {layer = "a", live = "200*N/10", member = 1 : i64, peak = "200*N/10", seconds = 1.000000e+00 : f64} : (!fsdp.whole) -> ()
      %7 = "fsdp.wait"(%5) : (!fsdp.gathering) -> !fsdp.whole
      "fsdp.forward"(%7) {layer = "b", live = "300*N/10", member = 0 : i64, peak = "300*N/10", seconds = 1.000000e+00 : f64} : (!fsdp.whole) -> ()
      "fsdp.loss"() {live = "300*N/10", member = 0 : i64, peak = "300*N/10"} : () -> ()
      "fsdp.backward"(%7, %3) {layer = "b", live = "200*N/10", member = 0 : i64, operandSegmentSizes = array<i32: 1, 1>, peak = "400*N/10", seconds = 2.000000e+00 : f64} : (!fsdp.whole, !fsdp.shard) -> ()
      "fsdp.forward"(%7) {layer = "b", live = "300*N/10", member = 1 : i64, peak = "300*N/10", seconds = 1.000000e+00 : f64} : (!fsdp.whole) -> ()
      "fsdp.loss"() {live = "300*N/10", member = 1 : i64, peak = "300*N/10"} : () -> ()
      "fsdp.backward"(%7, %3) {layer = "b", live = "200*N/10", member = 1 : i64, operandSegmentSizes = array<i32: 1, 1>, peak = "400*N/10", seconds = 2.000000e+00 : f64} : (!fsdp.whole, !fsdp.shard) -> ()
      "fsdp.reshard"(%7) : (!fsdp.whole) -> ()
      %8 = "fsdp.reduce_scatter"(%3) : (!fsdp.shard) -> !fsdp.reducing
      "fsdp.backward"(%6, %2) {layer = "a", live = "100*N/10", member = 0 : i64, operandSegmentSizes = array<i32: 1, 1>, peak = "300*N/10", seconds = 2.000000e+00 : f64} : (!fsdp.whole, !fsdp.shard) -> ()
      "fsdp.backward"(%6, %2) {layer = "a", live = "0*N/10", member = 1 : i64, operandSegmentSizes = array<i32: 1, 1>, peak = "200*N/10", seconds = 2.000000e+00 : f64} : (!fsdp.whole, !fsdp.shard) -> ()
      "fsdp.reshard"(%6) : (!fsdp.whole) -> ()
      %9 = "fsdp.reduce_scatter"(%2) : (!fsdp.shard) -> !fsdp.reducing
      "fsdp.wait"(%8) : (!fsdp.reducing) -> ()
      "fsdp.wait"(%9) : (!fsdp.reducing) -> ()
    }
    "fsdp.update"(%0, %1) : (!fsdp.shard, !fsdp.shard) -> ()
    return
  }
}
// -----
// After apply-reshard-settings: no change.
// -----
// After insert-recomputes:
module attributes {fsdp.costs = {all_reduce_latency = 0.000000e+00 : f64, all_reduce_seconds_per_byte = 0.000000e+00 : f64, budget = 900 : i64, copy_seconds_per_byte = 0.000000e+00 : f64, elements = 10 : i64, gather_latency = 1.000000e-05 : f64, gather_seconds_per_byte = 8.000000e-02 : f64, goal = "bytes", gradients = 100 : i64, holding = false, jams_forward = true, lost_seconds_per_byte = 0.000000e+00 : f64, margin = 0.000000e+00 : f64, member_bytes = 0 : i64, microbatches = 4 : i64, most_jammed = 2 : i64, optimizer = 0 : i64, optimizer_seconds = 0.000000e+00 : f64, optimizer_step = 0 : i64, other = 0 : i64, other_calls = 0 : i64, ranks = 2 : i64, reduce_latency = 1.000000e-05 : f64, reduce_seconds_per_byte = 8.000000e-02 : f64, rows = 0 : i64, shards = 0 : i64, spare = 4611686018427387904 : i64, sync = true}, fsdp.forecast = {activations = 400 : i64, budget = 900 : i64, compute_seconds = "6.0*M", parts = {activations = 400 : i64, "communication buffers" = 0 : i64, "gathered weights" = 200 : i64, gradients = 100 : i64, "optimizer state" = 0 : i64, other = 0 : i64, shards = 0 : i64, "whole gradients" = 100 : i64}, peak = 800 : i64, seconds = "52.00008 + 6.0*M", wire = "800 + 0*M"}, fsdp.off = {"deferred products" = "no weight's gradient in the last layers is a compiled matrix product"}, fsdp.pending = ["assign-streams"], fsdp.version = 3 : i64} {
  func.func @step(%arg0: index) {
    %c0 = arith.constant 0 : index
    %c1 = arith.constant 1 : index
    %0 = "fsdp.weight"() {bytes = 100 : i64, fqn = "a"} : () -> !fsdp.shard
    %1 = "fsdp.weight"() {bytes = 100 : i64, fqn = "b"} : () -> !fsdp.shard
    %2 = "fsdp.bucket"(%0) {decision = "keep for backward", label = "a", reason = "saves 8e+03 ms of link time"} : (!fsdp.shard) -> !fsdp.shard
    %3 = "fsdp.bucket"(%1) {decision = "keep for backward, reduce after its last use", label = "b", reason = "saves 2.4e+04 ms of link time"} : (!fsdp.shard) -> !fsdp.shard
    %c2 = arith.constant 2 : index
    scf.for %arg1 = %c0 to %arg0 step %c2 {
      "fsdp.microbatch"(%arg1) {jam = 2 : i64} : (index) -> ()
      %4 = "fsdp.all_gather"(%2) : (!fsdp.shard) -> !fsdp.gathering
      %5 = "fsdp.all_gather"(%3) : (!fsdp.shard) -> !fsdp.gathering
      %6 = "fsdp.wait"(%4) : (!fsdp.gathering) -> !fsdp.whole
      "fsdp.forward"(%6) {layer = "a", live = "100*N/10", member = 0 : i64, peak = "100*N/10", seconds = 1.000000e+00 : f64} : (!fsdp.whole) -> ()
      "fsdp.forward"(%6) {layer = "a", live = "200*N/10", member = 1 : i64, peak = "200*N/10", seconds = 1.000000e+00 : f64} : (!fsdp.whole) -> ()
      %7 = "fsdp.wait"(%5) : (!fsdp.gathering) -> !fsdp.whole
      "fsdp.forward"(%7) {layer = "b", live = "300*N/10", member = 0 : i64, peak = "300*N/10", seconds = 1.000000e+00 : f64} : (!fsdp.whole) -> ()
      "fsdp.loss"() {live = "300*N/10", member = 0 : i64, peak = "300*N/10"} : () -> ()
      "fsdp.backward"(%7, %3) {layer = "b", live = "200*N/10", member = 0 : i64, operandSegmentSizes = array<i32: 1, 1>, peak = "400*N/10", seconds = 2.000000e+00 : f64} : (!fsdp.whole, !fsdp.shard) -> ()
      "fsdp.forward"(%7) {layer = "b", live = "300*N/10", member = 1 : i64, peak = "300*N/10", seconds = 1.000000e+00 : f64} : (!fsdp.whole) -> ()
      "fsdp.loss"() {live = "300*N/10", member = 1 : i64, peak = "300*N/10"} : () -> ()
      "fsdp.backward"(%7, %3) {layer = "b", live = "200*N/10", member = 1 : i64, operandSegmentSizes = array<i32: 1, 1>, peak = "400*N/10", seconds = 2.000000e+00 : f64} : (!fsdp.whole, !fsdp.shard) -> ()
      "fsdp.reshard"(%7) : (!fsdp.whole) -> ()
      %8 = "fsdp.reduce_scatter"(%3) : (!fsdp.shard) -> !fsdp.reducing
      "fsdp.backward"(%6, %2) {layer = "a", live = "100*N/10", member = 0 : i64, operandSegmentSizes = array<i32: 1, 1>, peak = "300*N/10", seconds = 2.000000e+00 : f64} : (!fsdp.whole, !fsdp.shard) -> ()
      "fsdp.backward"(%6, %2) {layer = "a", live = "0*N/10", member = 1 : i64, operandSegmentSizes = array<i32: 1, 1>, peak = "200*N/10", seconds = 2.000000e+00 : f64} : (!fsdp.whole, !fsdp.shard) -> ()
      "fsdp.reshard"(%6) : (!fsdp.whole) -> ()
      %9 = "fsdp.reduce_scatter"(%2) : (!fsdp.shard) -> !fsdp.reducing
      "fsdp.wait"(%8) : (!fsdp.reducing) -> ()
      "fsdp.wait"(%9) : (!fsdp.reducing) -> ()
    }
    "fsdp.update"(%0, %1) : (!fsdp.shard, !fsdp.shard) -> ()
    return
  }
}
// -----
// After gather-early:
module attributes {fsdp.costs = {all_reduce_latency = 0.000000e+00 : f64, all_reduce_seconds_per_byte = 0.000000e+00 : f64, budget = 900 : i64, copy_seconds_per_byte = 0.000000e+00 : f64, elements = 10 : i64, gather_latency = 1.000000e-05 : f64, gather_seconds_per_byte = 8.000000e-02 : f64, goal = "bytes", gradients = 100 : i64, holding = false, jams_forward = true, lost_seconds_per_byte = 0.000000e+00 : f64, margin = 0.000000e+00 : f64, member_bytes = 0 : i64, microbatches = 4 : i64, most_jammed = 2 : i64, optimizer = 0 : i64, optimizer_seconds = 0.000000e+00 : f64, optimizer_step = 0 : i64, other = 0 : i64, other_calls = 0 : i64, ranks = 2 : i64, reduce_latency = 1.000000e-05 : f64, reduce_seconds_per_byte = 8.000000e-02 : f64, rows = 0 : i64, shards = 0 : i64, spare = 4611686018427387904 : i64, sync = true}, fsdp.forecast = {activations = 400 : i64, budget = 900 : i64, compute_seconds = "6.0*M", parts = {activations = 400 : i64, "communication buffers" = 0 : i64, "gathered weights" = 200 : i64, gradients = 100 : i64, "optimizer state" = 0 : i64, other = 0 : i64, shards = 0 : i64, "whole gradients" = 100 : i64}, peak = 800 : i64, seconds = "52.00008 + 6.0*M", wire = "800 + 0*M"}, fsdp.off = {"deferred products" = "no weight's gradient in the last layers is a compiled matrix product", "early gathers" = "the optimizer's step has not been timed"}, fsdp.pending = ["assign-streams"], fsdp.version = 3 : i64} {
  func.func @step(%arg0: index) {
    %c0 = arith.constant 0 : index
    %c1 = arith.constant 1 : index
    %0 = "fsdp.weight"() {bytes = 100 : i64, fqn = "a"} : () -> !fsdp.shard
    %1 = "fsdp.weight"() {bytes = 100 : i64, fqn = "b"} : () -> !fsdp.shard
    %2 = "fsdp.bucket"(%0) {decision = "keep for backward", label = "a", reason = "saves 8e+03 ms of link time"} : (!fsdp.shard) -> !fsdp.shard
    %3 = "fsdp.bucket"(%1) {decision = "keep for backward, reduce after its last use", label = "b", reason = "saves 2.4e+04 ms of link time"} : (!fsdp.shard) -> !fsdp.shard
    %c2 = arith.constant 2 : index
    scf.for %arg1 = %c0 to %arg0 step %c2 {
      "fsdp.microbatch"(%arg1) {jam = 2 : i64} : (index) -> ()
      %4 = "fsdp.all_gather"(%2) : (!fsdp.shard) -> !fsdp.gathering
      %5 = "fsdp.all_gather"(%3) : (!fsdp.shard) -> !fsdp.gathering
      %6 = "fsdp.wait"(%4) : (!fsdp.gathering) -> !fsdp.whole
      "fsdp.forward"(%6) {layer = "a", live = "100*N/10", member = 0 : i64, peak = "100*N/10", seconds = 1.000000e+00 : f64} : (!fsdp.whole) -> ()
      "fsdp.forward"(%6) {layer = "a", live = "200*N/10", member = 1 : i64, peak = "200*N/10", seconds = 1.000000e+00 : f64} : (!fsdp.whole) -> ()
      %7 = "fsdp.wait"(%5) : (!fsdp.gathering) -> !fsdp.whole
      "fsdp.forward"(%7) {layer = "b", live = "300*N/10", member = 0 : i64, peak = "300*N/10", seconds = 1.000000e+00 : f64} : (!fsdp.whole) -> ()
      "fsdp.loss"() {live = "300*N/10", member = 0 : i64, peak = "300*N/10"} : () -> ()
      "fsdp.backward"(%7, %3) {layer = "b", live = "200*N/10", member = 0 : i64, operandSegmentSizes = array<i32: 1, 1>, peak = "400*N/10", seconds = 2.000000e+00 : f64} : (!fsdp.whole, !fsdp.shard) -> ()
      "fsdp.forward"(%7) {layer = "b", live = "300*N/10", member = 1 : i64, peak = "300*N/10", seconds = 1.000000e+00 : f64} : (!fsdp.whole) -> ()
      "fsdp.loss"() {live = "300*N/10", member = 1 : i64, peak = "300*N/10"} : () -> ()
      "fsdp.backward"(%7, %3) {layer = "b", live = "200*N/10", member = 1 : i64, operandSegmentSizes = array<i32: 1, 1>, peak = "400*N/10", seconds = 2.000000e+00 : f64} : (!fsdp.whole, !fsdp.shard) -> ()
      "fsdp.reshard"(%7) : (!fsdp.whole) -> ()
      %8 = "fsdp.reduce_scatter"(%3) : (!fsdp.shard) -> !fsdp.reducing
      "fsdp.backward"(%6, %2) {layer = "a", live = "100*N/10", member = 0 : i64, operandSegmentSizes = array<i32: 1, 1>, peak = "300*N/10", seconds = 2.000000e+00 : f64} : (!fsdp.whole, !fsdp.shard) -> ()
      "fsdp.backward"(%6, %2) {layer = "a", live = "0*N/10", member = 1 : i64, operandSegmentSizes = array<i32: 1, 1>, peak = "200*N/10", seconds = 2.000000e+00 : f64} : (!fsdp.whole, !fsdp.shard) -> ()
      "fsdp.reshard"(%6) : (!fsdp.whole) -> ()
      %9 = "fsdp.reduce_scatter"(%2) : (!fsdp.shard) -> !fsdp.reducing
      "fsdp.wait"(%8) : (!fsdp.reducing) -> ()
      "fsdp.wait"(%9) : (!fsdp.reducing) -> ()
    }
    "fsdp.update"(%0, %1) : (!fsdp.shard, !fsdp.shard) -> ()
    return
  }
}
// -----
// After assign-streams:
module attributes {fsdp.costs = {all_reduce_latency = 0.000000e+00 : f64, all_reduce_seconds_per_byte = 0.000000e+00 : f64, budget = 900 : i64, copy_seconds_per_byte = 0.000000e+00 : f64, elements = 10 : i64, gather_latency = 1.000000e-05 : f64, gather_seconds_per_byte = 8.000000e-02 : f64, goal = "bytes", gradients = 100 : i64, holding = false, jams_forward = true, lost_seconds_per_byte = 0.000000e+00 : f64, margin = 0.000000e+00 : f64, member_bytes = 0 : i64, microbatches = 4 : i64, most_jammed = 2 : i64, optimizer = 0 : i64, optimizer_seconds = 0.000000e+00 : f64, optimizer_step = 0 : i64, other = 0 : i64, other_calls = 0 : i64, ranks = 2 : i64, reduce_latency = 1.000000e-05 : f64, reduce_seconds_per_byte = 8.000000e-02 : f64, rows = 0 : i64, shards = 0 : i64, spare = 4611686018427387904 : i64, sync = true}, fsdp.forecast = {activations = 400 : i64, budget = 900 : i64, compute_seconds = "6.0*M", parts = {activations = 400 : i64, "communication buffers" = 0 : i64, "gathered weights" = 200 : i64, gradients = 100 : i64, "optimizer state" = 0 : i64, other = 0 : i64, shards = 0 : i64, "whole gradients" = 100 : i64}, peak = 800 : i64, seconds = "52.00008 + 6.0*M", wire = "800 + 0*M"}, fsdp.off = {"deferred products" = "no weight's gradient in the last layers is a compiled matrix product", "early gathers" = "the optimizer's step has not been timed"}, fsdp.version = 3 : i64} {
  func.func @step(%arg0: index) {
    %c0 = arith.constant 0 : index
    %c1 = arith.constant 1 : index
    %0 = "fsdp.weight"() {bytes = 100 : i64, fqn = "a"} : () -> !fsdp.shard
    %1 = "fsdp.weight"() {bytes = 100 : i64, fqn = "b"} : () -> !fsdp.shard
    %2 = "fsdp.bucket"(%0) {decision = "keep for backward", label = "a", reason = "saves 8e+03 ms of link time"} : (!fsdp.shard) -> !fsdp.shard
    %3 = "fsdp.bucket"(%1) {decision = "keep for backward, reduce after its last use", label = "b", reason = "saves 2.4e+04 ms of link time"} : (!fsdp.shard) -> !fsdp.shard
    %c2 = arith.constant 2 : index
    scf.for %arg1 = %c0 to %arg0 step %c2 {
      "fsdp.microbatch"(%arg1) {jam = 2 : i64} : (index) -> ()
      %4 = "fsdp.all_gather"(%2) {stream = "gather"} : (!fsdp.shard) -> !fsdp.gathering
      %5 = "fsdp.all_gather"(%3) {stream = "gather"} : (!fsdp.shard) -> !fsdp.gathering
      %6 = "fsdp.wait"(%4) : (!fsdp.gathering) -> !fsdp.whole
      "fsdp.forward"(%6) {layer = "a", live = "100*N/10", member = 0 : i64, peak = "100*N/10", seconds = 1.000000e+00 : f64} : (!fsdp.whole) -> ()
      "fsdp.forward"(%6) {layer = "a", live = "200*N/10", member = 1 : i64, peak = "200*N/10", seconds = 1.000000e+00 : f64} : (!fsdp.whole) -> ()
      %7 = "fsdp.wait"(%5) : (!fsdp.gathering) -> !fsdp.whole
      "fsdp.forward"(%7) {layer = "b", live = "300*N/10", member = 0 : i64, peak = "300*N/10", seconds = 1.000000e+00 : f64} : (!fsdp.whole) -> ()
      "fsdp.loss"() {live = "300*N/10", member = 0 : i64, peak = "300*N/10"} : () -> ()
      "fsdp.backward"(%7, %3) {layer = "b", live = "200*N/10", member = 0 : i64, operandSegmentSizes = array<i32: 1, 1>, peak = "400*N/10", seconds = 2.000000e+00 : f64} : (!fsdp.whole, !fsdp.shard) -> ()
      "fsdp.forward"(%7) {layer = "b", live = "300*N/10", member = 1 : i64, peak = "300*N/10", seconds = 1.000000e+00 : f64} : (!fsdp.whole) -> ()
      "fsdp.loss"() {live = "300*N/10", member = 1 : i64, peak = "300*N/10"} : () -> ()
      "fsdp.backward"(%7, %3) {layer = "b", live = "200*N/10", member = 1 : i64, operandSegmentSizes = array<i32: 1, 1>, peak = "400*N/10", seconds = 2.000000e+00 : f64} : (!fsdp.whole, !fsdp.shard) -> ()
      "fsdp.reshard"(%7) : (!fsdp.whole) -> ()
      %8 = "fsdp.reduce_scatter"(%3) {stream = "reduce"} : (!fsdp.shard) -> !fsdp.reducing
      "fsdp.backward"(%6, %2) {layer = "a", live = "100*N/10", member = 0 : i64, operandSegmentSizes = array<i32: 1, 1>, peak = "300*N/10", seconds = 2.000000e+00 : f64} : (!fsdp.whole, !fsdp.shard) -> ()
      "fsdp.backward"(%6, %2) {layer = "a", live = "0*N/10", member = 1 : i64, operandSegmentSizes = array<i32: 1, 1>, peak = "200*N/10", seconds = 2.000000e+00 : f64} : (!fsdp.whole, !fsdp.shard) -> ()
      "fsdp.reshard"(%6) : (!fsdp.whole) -> ()
      %9 = "fsdp.reduce_scatter"(%2) {stream = "reduce"} : (!fsdp.shard) -> !fsdp.reducing
      "fsdp.wait"(%8) : (!fsdp.reducing) -> ()
      "fsdp.wait"(%9) : (!fsdp.reducing) -> ()
    }
    "fsdp.update"(%0, %1) : (!fsdp.shard, !fsdp.shard) -> ()
    return
  }
}
// -----
// After verify: no change.

// After defer-products:
module attributes {fsdp.costs = {budget = 650 : i64, copy_seconds_per_byte = 3.000000e-02 : f64, elements = 10 : i64, gather_seconds_per_byte = 8.000000e-03 : f64, reduce_seconds_per_byte = 8.000000e-03 : f64}, fsdp.off = {"deferred products" = "no weight's gradient in the last layers is a compiled matrix product"}, fsdp.pending = ["insert-all-gathers", "insert-reduce-scatters", "place-reshards", "insert-all-reduces", "insert-recomputes", "assign-streams"], fsdp.version = 3 : i64} {
  func.func @step(%arg0: index) {
    %c0 = arith.constant 0 : index
    %c1 = arith.constant 1 : index
    %0 = "fsdp.weight"() {bytes = 100 : i64, fqn = "a", gather_buffer = 20 : i64, offloaded_bytes = 50 : i64, reduce_buffer = 30 : i64} : () -> !fsdp.shard
    %1 = "fsdp.weight"() {bytes = 100 : i64, fqn = "b", gather_buffer = 20 : i64, offloaded_bytes = 50 : i64, reduce_buffer = 30 : i64} : () -> !fsdp.shard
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
module attributes {fsdp.costs = {budget = 650 : i64, copy_seconds_per_byte = 3.000000e-02 : f64, elements = 10 : i64, gather_seconds_per_byte = 8.000000e-03 : f64, reduce_seconds_per_byte = 8.000000e-03 : f64}, fsdp.off = {"deferred products" = "no weight's gradient in the last layers is a compiled matrix product"}, fsdp.pending = ["insert-all-gathers", "insert-reduce-scatters", "place-reshards", "insert-all-reduces", "insert-recomputes", "assign-streams"], fsdp.version = 3 : i64} {
  func.func @step(%arg0: index) {
    %c0 = arith.constant 0 : index
    %c1 = arith.constant 1 : index
    %0 = "fsdp.weight"() {bytes = 100 : i64, fqn = "a", gather_buffer = 20 : i64, offloaded_bytes = 50 : i64, reduce_buffer = 30 : i64} : () -> !fsdp.shard
    %1 = "fsdp.weight"() {bytes = 100 : i64, fqn = "b", gather_buffer = 20 : i64, offloaded_bytes = 50 : i64, reduce_buffer = 30 : i64} : () -> !fsdp.shard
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
// After jam: no change.
// -----
// After peel: no change.
// -----
// After insert-all-gathers:
module attributes {fsdp.costs = {budget = 650 : i64, copy_seconds_per_byte = 3.000000e-02 : f64, elements = 10 : i64, gather_seconds_per_byte = 8.000000e-03 : f64, reduce_seconds_per_byte = 8.000000e-03 : f64}, fsdp.off = {"deferred products" = "no weight's gradient in the last layers is a compiled matrix product"}, fsdp.pending = ["insert-reduce-scatters", "place-reshards", "insert-all-reduces", "insert-recomputes", "assign-streams"], fsdp.version = 3 : i64} {
  func.func @step(%arg0: index) {
    %c0 = arith.constant 0 : index
    %c1 = arith.constant 1 : index
    %0 = "fsdp.weight"() {bytes = 100 : i64, fqn = "a", gather_buffer = 20 : i64, offloaded_bytes = 50 : i64, reduce_buffer = 30 : i64} : () -> !fsdp.shard
    %1 = "fsdp.weight"() {bytes = 100 : i64, fqn = "b", gather_buffer = 20 : i64, offloaded_bytes = 50 : i64, reduce_buffer = 30 : i64} : () -> !fsdp.shard
    %2 = "fsdp.bucket"(%0) {label = "a"} : (!fsdp.shard) -> !fsdp.shard
    %3 = "fsdp.bucket"(%1) {label = "b"} : (!fsdp.shard) -> !fsdp.shard
    scf.for %arg1 = %c0 to %arg0 step %c1 {
      "fsdp.microbatch"(%arg1) : (index) -> ()
      %4 = "fsdp.all_gather"(%2) : (!fsdp.shard) -> !fsdp.gathering
      %5 = "fsdp.wait"(%4) : (!fsdp.gathering) -> !fsdp.whole
      "fsdp.forward"(%5) {layer = "a", live = "10*N", peak = "10*N", seconds = 1.000000e+00 : f64} : (!fsdp.whole) -> ()
      %6 = "fsdp.all_gather"(%3) : (!fsdp.shard) -> !fsdp.gathering
      %7 = "fsdp.wait"(%6) : (!fsdp.gathering) -> !fsdp.whole
      "fsdp.forward"(%7) {layer = "b", live = "20*N", peak = "20*N", seconds = 1.000000e+00 : f64} : (!fsdp.whole) -> ()
      "fsdp.loss"() {live = "20*N", peak = "20*N"} : () -> ()
      %8 = "fsdp.all_gather"(%3) : (!fsdp.shard) -> !fsdp.gathering
      %9 = "fsdp.wait"(%8) : (!fsdp.gathering) -> !fsdp.whole
      "fsdp.backward"(%9, %3) {layer = "b", live = "10*N", operandSegmentSizes = array<i32: 1, 1>, peak = "20*N + 100", seconds = 2.000000e+00 : f64} : (!fsdp.whole, !fsdp.shard) -> ()
      %10 = "fsdp.all_gather"(%2) : (!fsdp.shard) -> !fsdp.gathering
      %11 = "fsdp.wait"(%10) : (!fsdp.gathering) -> !fsdp.whole
      "fsdp.backward"(%11, %2) {layer = "a", operandSegmentSizes = array<i32: 1, 1>, peak = "10*N + 100", seconds = 2.000000e+00 : f64} : (!fsdp.whole, !fsdp.shard) -> ()
    }
    "fsdp.update"(%0, %1) : (!fsdp.shard, !fsdp.shard) -> ()
    return
  }
}
// -----
// After insert-reduce-scatters:
module attributes {fsdp.costs = {budget = 650 : i64, copy_seconds_per_byte = 3.000000e-02 : f64, elements = 10 : i64, gather_seconds_per_byte = 8.000000e-03 : f64, reduce_seconds_per_byte = 8.000000e-03 : f64}, fsdp.off = {"deferred products" = "no weight's gradient in the last layers is a compiled matrix product"}, fsdp.pending = ["place-reshards", "insert-all-reduces", "insert-recomputes", "assign-streams"], fsdp.version = 3 : i64} {
  func.func @step(%arg0: index) {
    %c0 = arith.constant 0 : index
    %c1 = arith.constant 1 : index
    %0 = "fsdp.weight"() {bytes = 100 : i64, fqn = "a", gather_buffer = 20 : i64, offloaded_bytes = 50 : i64, reduce_buffer = 30 : i64} : () -> !fsdp.shard
    %1 = "fsdp.weight"() {bytes = 100 : i64, fqn = "b", gather_buffer = 20 : i64, offloaded_bytes = 50 : i64, reduce_buffer = 30 : i64} : () -> !fsdp.shard
    %2 = "fsdp.bucket"(%0) {label = "a"} : (!fsdp.shard) -> !fsdp.shard
    %3 = "fsdp.bucket"(%1) {label = "b"} : (!fsdp.shard) -> !fsdp.shard
    scf.for %arg1 = %c0 to %arg0 step %c1 {
      "fsdp.microbatch"(%arg1) : (index) -> ()
      %4 = "fsdp.all_gather"(%2) : (!fsdp.shard) -> !fsdp.gathering
      %5 = "fsdp.wait"(%4) : (!fsdp.gathering) -> !fsdp.whole
      "fsdp.forward"(%5) {layer = "a", live = "10*N", peak = "10*N", seconds = 1.000000e+00 : f64} : (!fsdp.whole) -> ()
      %6 = "fsdp.all_gather"(%3) : (!fsdp.shard) -> !fsdp.gathering
      %7 = "fsdp.wait"(%6) : (!fsdp.gathering) -> !fsdp.whole
      "fsdp.forward"(%7) {layer = "b", live = "20*N", peak = "20*N", seconds = 1.000000e+00 : f64} : (!fsdp.whole) -> ()
      "fsdp.loss"() {live = "20*N", peak = "20*N"} : () -> ()
      %8 = "fsdp.all_gather"(%3) : (!fsdp.shard) -> !fsdp.gathering
      %9 = "fsdp.wait"(%8) : (!fsdp.gathering) -> !fsdp.whole
      "fsdp.backward"(%9, %3) {layer = "b", live = "10*N", operandSegmentSizes = array<i32: 1, 1>, peak = "20*N + 100", seconds = 2.000000e+00 : f64} : (!fsdp.whole, !fsdp.shard) -> ()
      %10 = "fsdp.reduce_scatter"(%3) : (!fsdp.shard) -> !fsdp.reducing
      "fsdp.wait"(%10) : (!fsdp.reducing) -> ()
      %11 = "fsdp.all_gather"(%2) : (!fsdp.shard) -> !fsdp.gathering
      %12 = "fsdp.wait"(%11) : (!fsdp.gathering) -> !fsdp.whole
      "fsdp.backward"(%12, %2) {layer = "a", operandSegmentSizes = array<i32: 1, 1>, peak = "10*N + 100", seconds = 2.000000e+00 : f64} : (!fsdp.whole, !fsdp.shard) -> ()
      %13 = "fsdp.reduce_scatter"(%2) : (!fsdp.shard) -> !fsdp.reducing
      "fsdp.wait"(%13) : (!fsdp.reducing) -> ()
    }
    "fsdp.update"(%0, %1) : (!fsdp.shard, !fsdp.shard) -> ()
    return
  }
}
// -----
// After plan:
module attributes {fsdp.costs = {budget = 650 : i64, copy_seconds_per_byte = 3.000000e-02 : f64, elements = 10 : i64, gather_seconds_per_byte = 8.000000e-03 : f64, reduce_seconds_per_byte = 8.000000e-03 : f64}, fsdp.forecast = {activations = 300 : i64, budget = 650 : i64, compute_seconds = "6.0*M", parts = {activations = 300 : i64, "communication buffers" = 0 : i64, "gathered weights" = 200 : i64, gradients = 0 : i64, "optimizer state" = 0 : i64, other = 0 : i64, shards = 0 : i64, "whole gradients" = 0 : i64}, peak = 500 : i64, seconds = "0.0 + 9.5*M", wire = "0 + 400*M"}, fsdp.off = {"deferred products" = "no weight's gradient in the last layers is a compiled matrix product"}, fsdp.pending = ["place-reshards", "insert-all-reduces", "insert-recomputes", "assign-streams"], fsdp.version = 3 : i64} {
  func.func @step(%arg0: index) {
    %c0 = arith.constant 0 : index
    %c1 = arith.constant 1 : index
    %0 = "fsdp.weight"() {bytes = 100 : i64, fqn = "a", gather_buffer = 20 : i64, offloaded_bytes = 50 : i64, reduce_buffer = 30 : i64} : () -> !fsdp.shard
    %1 = "fsdp.weight"() {bytes = 100 : i64, fqn = "b", gather_buffer = 20 : i64, offloaded_bytes = 50 : i64, reduce_buffer = 30 : i64} : () -> !fsdp.shard
    %2 = "fsdp.bucket"(%0) {decision = "keep for backward", label = "a", reason = "saves 1.5e+03 ms of link time"} : (!fsdp.shard) -> !fsdp.shard
    %3 = "fsdp.bucket"(%1) {decision = "keep for backward", label = "b", reason = "saves 1.5e+03 ms of link time"} : (!fsdp.shard) -> !fsdp.shard
    scf.for %arg1 = %c0 to %arg0 step %c1 {
      "fsdp.microbatch"(%arg1) : (index) -> ()
      %4 = "fsdp.all_gather"(%2) : (!fsdp.shard) -> !fsdp.gathering
      %5 = "fsdp.wait"(%4) : (!fsdp.gathering) -> !fsdp.whole
      "fsdp.forward"(%5) {layer = "a", live = "10*N", peak = "10*N", seconds = 1.000000e+00 : f64} : (!fsdp.whole) -> ()
      %6 = "fsdp.all_gather"(%3) {ahead = 1 : i64} : (!fsdp.shard) -> !fsdp.gathering
      %7 = "fsdp.wait"(%6) : (!fsdp.gathering) -> !fsdp.whole
      "fsdp.forward"(%7) {layer = "b", live = "20*N", peak = "20*N", seconds = 1.000000e+00 : f64} : (!fsdp.whole) -> ()
      "fsdp.loss"() {live = "20*N", peak = "20*N"} : () -> ()
      %8 = "fsdp.all_gather"(%3) {keep = true} : (!fsdp.shard) -> !fsdp.gathering
      %9 = "fsdp.wait"(%8) : (!fsdp.gathering) -> !fsdp.whole
      "fsdp.backward"(%9, %3) {layer = "b", live = "10*N", operandSegmentSizes = array<i32: 1, 1>, peak = "20*N + 100", seconds = 2.000000e+00 : f64} : (!fsdp.whole, !fsdp.shard) -> ()
      %10 = "fsdp.reduce_scatter"(%3) {behind = 1 : i64} : (!fsdp.shard) -> !fsdp.reducing
      "fsdp.wait"(%10) : (!fsdp.reducing) -> ()
      %11 = "fsdp.all_gather"(%2) {keep = true} : (!fsdp.shard) -> !fsdp.gathering
      %12 = "fsdp.wait"(%11) : (!fsdp.gathering) -> !fsdp.whole
      "fsdp.backward"(%12, %2) {layer = "a", operandSegmentSizes = array<i32: 1, 1>, peak = "10*N + 100", seconds = 2.000000e+00 : f64} : (!fsdp.whole, !fsdp.shard) -> ()
      %13 = "fsdp.reduce_scatter"(%2) : (!fsdp.shard) -> !fsdp.reducing
      "fsdp.wait"(%13) : (!fsdp.reducing) -> ()
    }
    "fsdp.update"(%0, %1) : (!fsdp.shard, !fsdp.shard) -> ()
    return
  }
}
// -----
// After keep-weights:
module attributes {fsdp.costs = {budget = 650 : i64, copy_seconds_per_byte = 3.000000e-02 : f64, elements = 10 : i64, gather_seconds_per_byte = 8.000000e-03 : f64, reduce_seconds_per_byte = 8.000000e-03 : f64}, fsdp.forecast = {activations = 300 : i64, budget = 650 : i64, compute_seconds = "6.0*M", parts = {activations = 300 : i64, "communication buffers" = 0 : i64, "gathered weights" = 200 : i64, gradients = 0 : i64, "optimizer state" = 0 : i64, other = 0 : i64, shards = 0 : i64, "whole gradients" = 0 : i64}, peak = 500 : i64, seconds = "0.0 + 9.5*M", wire = "0 + 400*M"}, fsdp.off = {"deferred products" = "no weight's gradient in the last layers is a compiled matrix product"}, fsdp.pending = ["place-reshards", "insert-all-reduces", "insert-recomputes", "assign-streams"], fsdp.version = 3 : i64} {
  func.func @step(%arg0: index) {
    %c0 = arith.constant 0 : index
    %c1 = arith.constant 1 : index
    %0 = "fsdp.weight"() {bytes = 100 : i64, fqn = "a", gather_buffer = 20 : i64, offloaded_bytes = 50 : i64, reduce_buffer = 30 : i64} : () -> !fsdp.shard
    %1 = "fsdp.weight"() {bytes = 100 : i64, fqn = "b", gather_buffer = 20 : i64, offloaded_bytes = 50 : i64, reduce_buffer = 30 : i64} : () -> !fsdp.shard
    %2 = "fsdp.bucket"(%0) {decision = "keep for backward", label = "a", reason = "saves 1.5e+03 ms of link time"} : (!fsdp.shard) -> !fsdp.shard
    %3 = "fsdp.bucket"(%1) {decision = "keep for backward", label = "b", reason = "saves 1.5e+03 ms of link time"} : (!fsdp.shard) -> !fsdp.shard
    scf.for %arg1 = %c0 to %arg0 step %c1 {
      "fsdp.microbatch"(%arg1) : (index) -> ()
      %4 = "fsdp.all_gather"(%2) : (!fsdp.shard) -> !fsdp.gathering
      %5 = "fsdp.wait"(%4) : (!fsdp.gathering) -> !fsdp.whole
      "fsdp.forward"(%5) {layer = "a", live = "10*N", peak = "10*N", seconds = 1.000000e+00 : f64} : (!fsdp.whole) -> ()
      %6 = "fsdp.all_gather"(%3) {ahead = 1 : i64} : (!fsdp.shard) -> !fsdp.gathering
      %7 = "fsdp.wait"(%6) : (!fsdp.gathering) -> !fsdp.whole
      "fsdp.forward"(%7) {layer = "b", live = "20*N", peak = "20*N", seconds = 1.000000e+00 : f64} : (!fsdp.whole) -> ()
      "fsdp.loss"() {live = "20*N", peak = "20*N"} : () -> ()
      "fsdp.backward"(%7, %3) {layer = "b", live = "10*N", operandSegmentSizes = array<i32: 1, 1>, peak = "20*N + 100", seconds = 2.000000e+00 : f64} : (!fsdp.whole, !fsdp.shard) -> ()
      %8 = "fsdp.reduce_scatter"(%3) {behind = 1 : i64} : (!fsdp.shard) -> !fsdp.reducing
      "fsdp.wait"(%8) : (!fsdp.reducing) -> ()
      "fsdp.backward"(%5, %2) {layer = "a", operandSegmentSizes = array<i32: 1, 1>, peak = "10*N + 100", seconds = 2.000000e+00 : f64} : (!fsdp.whole, !fsdp.shard) -> ()
      %9 = "fsdp.reduce_scatter"(%2) : (!fsdp.shard) -> !fsdp.reducing
      "fsdp.wait"(%9) : (!fsdp.reducing) -> ()
    }
    "fsdp.update"(%0, %1) : (!fsdp.shard, !fsdp.shard) -> ()
    return
  }
}
// -----
// After hoist-gathers: no change.
// -----
// After sink-reduce-scatters: no change.
// -----
// After place-reshards:
module attributes {fsdp.costs = {budget = 650 : i64, copy_seconds_per_byte = 3.000000e-02 : f64, elements = 10 : i64, gather_seconds_per_byte = 8.000000e-03 : f64, reduce_seconds_per_byte = 8.000000e-03 : f64}, fsdp.forecast = {activations = 300 : i64, budget = 650 : i64, compute_seconds = "6.0*M", parts = {activations = 300 : i64, "communication buffers" = 0 : i64, "gathered weights" = 200 : i64, gradients = 0 : i64, "optimizer state" = 0 : i64, other = 0 : i64, shards = 0 : i64, "whole gradients" = 0 : i64}, peak = 500 : i64, seconds = "0.0 + 9.5*M", wire = "0 + 400*M"}, fsdp.off = {"deferred products" = "no weight's gradient in the last layers is a compiled matrix product"}, fsdp.pending = ["insert-all-reduces", "insert-recomputes", "assign-streams"], fsdp.version = 3 : i64} {
  func.func @step(%arg0: index) {
    %c0 = arith.constant 0 : index
    %c1 = arith.constant 1 : index
    %0 = "fsdp.weight"() {bytes = 100 : i64, fqn = "a", gather_buffer = 20 : i64, offloaded_bytes = 50 : i64, reduce_buffer = 30 : i64} : () -> !fsdp.shard
    %1 = "fsdp.weight"() {bytes = 100 : i64, fqn = "b", gather_buffer = 20 : i64, offloaded_bytes = 50 : i64, reduce_buffer = 30 : i64} : () -> !fsdp.shard
    %2 = "fsdp.bucket"(%0) {decision = "keep for backward", label = "a", reason = "saves 1.5e+03 ms of link time"} : (!fsdp.shard) -> !fsdp.shard
    %3 = "fsdp.bucket"(%1) {decision = "keep for backward", label = "b", reason = "saves 1.5e+03 ms of link time"} : (!fsdp.shard) -> !fsdp.shard
    scf.for %arg1 = %c0 to %arg0 step %c1 {
      "fsdp.microbatch"(%arg1) : (index) -> ()
      %4 = "fsdp.all_gather"(%2) : (!fsdp.shard) -> !fsdp.gathering
      %5 = "fsdp.wait"(%4) : (!fsdp.gathering) -> !fsdp.whole
      "fsdp.forward"(%5) {layer = "a", live = "10*N", peak = "10*N", seconds = 1.000000e+00 : f64} : (!fsdp.whole) -> ()
      %6 = "fsdp.all_gather"(%3) {ahead = 1 : i64} : (!fsdp.shard) -> !fsdp.gathering
      %7 = "fsdp.wait"(%6) : (!fsdp.gathering) -> !fsdp.whole
      "fsdp.forward"(%7) {layer = "b", live = "20*N", peak = "20*N", seconds = 1.000000e+00 : f64} : (!fsdp.whole) -> ()
      "fsdp.loss"() {live = "20*N", peak = "20*N"} : () -> ()
      "fsdp.backward"(%7, %3) {layer = "b", live = "10*N", operandSegmentSizes = array<i32: 1, 1>, peak = "20*N + 100", seconds = 2.000000e+00 : f64} : (!fsdp.whole, !fsdp.shard) -> ()
      "fsdp.reshard"(%7) : (!fsdp.whole) -> ()
      %8 = "fsdp.reduce_scatter"(%3) {behind = 1 : i64} : (!fsdp.shard) -> !fsdp.reducing
      "fsdp.wait"(%8) : (!fsdp.reducing) -> ()
      "fsdp.backward"(%5, %2) {layer = "a", operandSegmentSizes = array<i32: 1, 1>, peak = "10*N + 100", seconds = 2.000000e+00 : f64} : (!fsdp.whole, !fsdp.shard) -> ()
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
module attributes {fsdp.costs = {budget = 650 : i64, copy_seconds_per_byte = 3.000000e-02 : f64, elements = 10 : i64, gather_seconds_per_byte = 8.000000e-03 : f64, reduce_seconds_per_byte = 8.000000e-03 : f64}, fsdp.forecast = {activations = 300 : i64, budget = 650 : i64, compute_seconds = "6.0*M", parts = {activations = 300 : i64, "communication buffers" = 0 : i64, "gathered weights" = 200 : i64, gradients = 0 : i64, "optimizer state" = 0 : i64, other = 0 : i64, shards = 0 : i64, "whole gradients" = 0 : i64}, peak = 500 : i64, seconds = "0.0 + 9.5*M", wire = "0 + 400*M"}, fsdp.off = {"deferred products" = "no weight's gradient in the last layers is a compiled matrix product"}, fsdp.pending = ["insert-all-reduces", "insert-recomputes", "assign-streams"], fsdp.version = 3 : i64} {
  func.func @step(%arg0: index) {
    %c0 = arith.constant 0 : index
    %c1 = arith.constant 1 : index
    %0 = "fsdp.weight"() {bytes = 100 : i64, fqn = "a", gather_buffer = 20 : i64, offloaded_bytes = 50 : i64, reduce_buffer = 30 : i64} : () -> !fsdp.shard
    %1 = "fsdp.weight"() {bytes = 100 : i64, fqn = "b", gather_buffer = 20 : i64, offloaded_bytes = 50 : i64, reduce_buffer = 30 : i64} : () -> !fsdp.shard
    %2 = "fsdp.bucket"(%0) {decision = "keep for backward", label = "a", reason = "saves 1.5e+03 ms of link time"} : (!fsdp.shard) -> !fsdp.shard
    %3 = "fsdp.bucket"(%1) {decision = "keep for backward", label = "b", reason = "saves 1.5e+03 ms of link time"} : (!fsdp.shard) -> !fsdp.shard
    scf.for %arg1 = %c0 to %arg0 step %c1 {
      "fsdp.microbatch"(%arg1) : (index) -> ()
      %4 = "fsdp.all_gather"(%2) : (!fsdp.shard) -> !fsdp.gathering
      %5 = "fsdp.all_gather"(%3) : (!fsdp.shard) -> !fsdp.gathering
      %6 = "fsdp.wait"(%4) : (!fsdp.gathering) -> !fsdp.whole
      "fsdp.forward"(%6) {layer = "a", live = "10*N", peak = "10*N", seconds = 1.000000e+00 : f64} : (!fsdp.whole) -> ()
      %7 = "fsdp.wait"(%5) : (!fsdp.gathering) -> !fsdp.whole
      "fsdp.forward"(%7) {layer = "b", live = "20*N", peak = "20*N", seconds = 1.000000e+00 : f64} : (!fsdp.whole) -> ()
      "fsdp.loss"() {live = "20*N", peak = "20*N"} : () -> ()
      "fsdp.backward"(%7, %3) {layer = "b", live = "10*N", operandSegmentSizes = array<i32: 1, 1>, peak = "20*N + 100", seconds = 2.000000e+00 : f64} : (!fsdp.whole, !fsdp.shard) -> ()
      "fsdp.reshard"(%7) : (!fsdp.whole) -> ()
      %8 = "fsdp.reduce_scatter"(%3) {behind = 1 : i64} : (!fsdp.shard) -> !fsdp.reducing
      "fsdp.wait"(%8) : (!fsdp.reducing) -> ()
      "fsdp.backward"(%6, %2) {layer = "a", operandSegmentSizes = array<i32: 1, 1>, peak = "10*N + 100", seconds = 2.000000e+00 : f64} : (!fsdp.whole, !fsdp.shard) -> ()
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
module attributes {fsdp.costs = {budget = 650 : i64, copy_seconds_per_byte = 3.000000e-02 : f64, elements = 10 : i64, gather_seconds_per_byte = 8.000000e-03 : f64, reduce_seconds_per_byte = 8.000000e-03 : f64}, fsdp.forecast = {activations = 300 : i64, budget = 650 : i64, compute_seconds = "6.0*M", parts = {activations = 300 : i64, "communication buffers" = 0 : i64, "gathered weights" = 200 : i64, gradients = 0 : i64, "optimizer state" = 0 : i64, other = 0 : i64, shards = 0 : i64, "whole gradients" = 0 : i64}, peak = 500 : i64, seconds = "0.0 + 9.5*M", wire = "0 + 400*M"}, fsdp.off = {"deferred products" = "no weight's gradient in the last layers is a compiled matrix product"}, fsdp.pending = ["insert-all-reduces", "insert-recomputes", "assign-streams"], fsdp.version = 3 : i64} {
  func.func @step(%arg0: index) {
    %c0 = arith.constant 0 : index
    %c1 = arith.constant 1 : index
    %0 = "fsdp.weight"() {bytes = 100 : i64, fqn = "a", gather_buffer = 20 : i64, offloaded_bytes = 50 : i64, reduce_buffer = 30 : i64} : () -> !fsdp.shard
    %1 = "fsdp.weight"() {bytes = 100 : i64, fqn = "b", gather_buffer = 20 : i64, offloaded_bytes = 50 : i64, reduce_buffer = 30 : i64} : () -> !fsdp.shard
    %2 = "fsdp.bucket"(%0) {decision = "keep for backward", label = "a", reason = "saves 1.5e+03 ms of link time"} : (!fsdp.shard) -> !fsdp.shard
    %3 = "fsdp.bucket"(%1) {decision = "keep for backward", label = "b", reason = "saves 1.5e+03 ms of link time"} : (!fsdp.shard) -> !fsdp.shard
    scf.for %arg1 = %c0 to %arg0 step %c1 {
      "fsdp.microbatch"(%arg1) : (index) -> ()
      %4 = "fsdp.all_gather"(%2) : (!fsdp.shard) -> !fsdp.gathering
      %5 = "fsdp.all_gather"(%3) : (!fsdp.shard) -> !fsdp.gathering
      %6 = "fsdp.wait"(%4) : (!fsdp.gathering) -> !fsdp.whole
      "fsdp.forward"(%6) {layer = "a", live = "10*N", peak = "10*N", seconds = 1.000000e+00 : f64} : (!fsdp.whole) -> ()
      %7 = "fsdp.wait"(%5) : (!fsdp.gathering) -> !fsdp.whole
      "fsdp.forward"(%7) {layer = "b", live = "20*N", peak = "20*N", seconds = 1.000000e+00 : f64} : (!fsdp.whole) -> ()
      "fsdp.loss"() {live = "20*N", peak = "20*N"} : () -> ()
      "fsdp.backward"(%7, %3) {layer = "b", live = "10*N", operandSegmentSizes = array<i32: 1, 1>, peak = "20*N + 100", seconds = 2.000000e+00 : f64} : (!fsdp.whole, !fsdp.shard) -> ()
      "fsdp.reshard"(%7) : (!fsdp.whole) -> ()
      %8 = "fsdp.reduce_scatter"(%3) : (!fsdp.shard) -> !fsdp.reducing
      "fsdp.backward"(%6, %2) {layer = "a", operandSegmentSizes = array<i32: 1, 1>, peak = "10*N + 100", seconds = 2.000000e+00 : f64} : (!fsdp.whole, !fsdp.shard) -> ()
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
module attributes {fsdp.costs = {budget = 650 : i64, copy_seconds_per_byte = 3.000000e-02 : f64, elements = 10 : i64, gather_seconds_per_byte = 8.000000e-03 : f64, reduce_seconds_per_byte = 8.000000e-03 : f64}, fsdp.forecast = {activations = 300 : i64, budget = 650 : i64, compute_seconds = "6.0*M", parts = {activations = 300 : i64, "communication buffers" = 0 : i64, "gathered weights" = 200 : i64, gradients = 0 : i64, "optimizer state" = 0 : i64, other = 0 : i64, shards = 0 : i64, "whole gradients" = 0 : i64}, peak = 500 : i64, seconds = "0.0 + 9.5*M", wire = "0 + 400*M"}, fsdp.off = {"deferred products" = "no weight's gradient in the last layers is a compiled matrix product"}, fsdp.pending = ["insert-recomputes", "assign-streams"], fsdp.version = 3 : i64} {
  func.func @step(%arg0: index) {
    %c0 = arith.constant 0 : index
    %c1 = arith.constant 1 : index
    %0 = "fsdp.weight"() {bytes = 100 : i64, fqn = "a", gather_buffer = 20 : i64, offloaded_bytes = 50 : i64, reduce_buffer = 30 : i64} : () -> !fsdp.shard
    %1 = "fsdp.weight"() {bytes = 100 : i64, fqn = "b", gather_buffer = 20 : i64, offloaded_bytes = 50 : i64, reduce_buffer = 30 : i64} : () -> !fsdp.shard
    %2 = "fsdp.bucket"(%0) {decision = "keep for backward", label = "a", reason = "saves 1.5e+03 ms of link time"} : (!fsdp.shard) -> !fsdp.shard
    %3 = "fsdp.bucket"(%1) {decision = "keep for backward", label = "b", reason = "saves 1.5e+03 ms of link time"} : (!fsdp.shard) -> !fsdp.shard
    scf.for %arg1 = %c0 to %arg0 step %c1 {
      "fsdp.microbatch"(%arg1) : (index) -> ()
      %4 = "fsdp.all_gather"(%2) : (!fsdp.shard) -> !fsdp.gathering
      %5 = "fsdp.all_gather"(%3) : (!fsdp.shard) -> !fsdp.gathering
      %6 = "fsdp.wait"(%4) : (!fsdp.gathering) -> !fsdp.whole
      "fsdp.forward"(%6) {layer = "a", live = "10*N", peak = "10*N", seconds = 1.000000e+00 : f64} : (!fsdp.whole) -> ()
      %7 = "fsdp.wait"(%5) : (!fsdp.gathering) -> !fsdp.whole
      "fsdp.forward"(%7) {layer = "b", live = "20*N", peak = "20*N", seconds = 1.000000e+00 : f64} : (!fsdp.whole) -> ()
      "fsdp.loss"() {live = "20*N", peak = "20*N"} : () -> ()
      "fsdp.backward"(%7, %3) {layer = "b", live = "10*N", operandSegmentSizes = array<i32: 1, 1>, peak = "20*N + 100", seconds = 2.000000e+00 : f64} : (!fsdp.whole, !fsdp.shard) -> ()
      "fsdp.reshard"(%7) : (!fsdp.whole) -> ()
      %8 = "fsdp.reduce_scatter"(%3) : (!fsdp.shard) -> !fsdp.reducing
      "fsdp.backward"(%6, %2) {layer = "a", operandSegmentSizes = array<i32: 1, 1>, peak = "10*N + 100", seconds = 2.000000e+00 : f64} : (!fsdp.whole, !fsdp.shard) -> ()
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
module attributes {fsdp.costs = {budget = 650 : i64, copy_seconds_per_byte = 3.000000e-02 : f64, elements = 10 : i64, gather_seconds_per_byte = 8.000000e-03 : f64, reduce_seconds_per_byte = 8.000000e-03 : f64}, fsdp.forecast = {activations = 300 : i64, budget = 650 : i64, compute_seconds = "6.0*M", parts = {activations = 300 : i64, "communication buffers" = 0 : i64, "gathered weights" = 200 : i64, gradients = 0 : i64, "optimizer state" = 0 : i64, other = 0 : i64, shards = 0 : i64, "whole gradients" = 0 : i64}, peak = 500 : i64, seconds = "0.0 + 9.5*M", wire = "0 + 400*M"}, fsdp.off = {"deferred products" = "no weight's gradient in the last layers is a compiled matrix product"}, fsdp.pending = ["assign-streams"], fsdp.version = 3 : i64} {
  func.func @step(%arg0: index) {
    %c0 = arith.constant 0 : index
    %c1 = arith.constant 1 : index
    %0 = "fsdp.weight"() {bytes = 100 : i64, fqn = "a", gather_buffer = 20 : i64, offloaded_bytes = 50 : i64, reduce_buffer = 30 : i64} : () -> !fsdp.shard
    %1 = "fsdp.weight"() {bytes = 100 : i64, fqn = "b", gather_buffer = 20 : i64, offloaded_bytes = 50 : i64, reduce_buffer = 30 : i64} : () -> !fsdp.shard
    %2 = "fsdp.bucket"(%0) {decision = "keep for backward", label = "a", reason = "saves 1.5e+03 ms of link time"} : (!fsdp.shard) -> !fsdp.shard
    %3 = "fsdp.bucket"(%1) {decision = "keep for backward", label = "b", reason = "saves 1.5e+03 ms of link time"} : (!fsdp.shard) -> !fsdp.shard
    scf.for %arg1 = %c0 to %arg0 step %c1 {
      "fsdp.microbatch"(%arg1) : (index) -> ()
      %4 = "fsdp.all_gather"(%2) : (!fsdp.shard) -> !fsdp.gathering
      %5 = "fsdp.all_gather"(%3) : (!fsdp.shard) -> !fsdp.gathering
      %6 = "fsdp.wait"(%4) : (!fsdp.gathering) -> !fsdp.whole
      "fsdp.forward"(%6) {layer = "a", live = "10*N", peak = "10*N", seconds = 1.000000e+00 : f64} : (!fsdp.whole) -> ()
      %7 = "fsdp.wait"(%5) : (!fsdp.gathering) -> !fsdp.whole
      "fsdp.forward"(%7) {layer = "b", live = "20*N", peak = "20*N", seconds = 1.000000e+00 : f64} : (!fsdp.whole) -> ()
      "fsdp.loss"() {live = "20*N", peak = "20*N"} : () -> ()
      "fsdp.backward"(%7, %3) {layer = "b", live = "10*N", operandSegmentSizes = array<i32: 1, 1>, peak = "20*N + 100", seconds = 2.000000e+00 : f64} : (!fsdp.whole, !fsdp.shard) -> ()
      "fsdp.reshard"(%7) : (!fsdp.whole) -> ()
      %8 = "fsdp.reduce_scatter"(%3) : (!fsdp.shard) -> !fsdp.reducing
      "fsdp.backward"(%6, %2) {layer = "a", operandSegmentSizes = array<i32: 1, 1>, peak = "10*N + 100", seconds = 2.000000e+00 : f64} : (!fsdp.whole, !fsdp.shard) -> ()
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
module attributes {fsdp.costs = {budget = 650 : i64, copy_seconds_per_byte = 3.000000e-02 : f64, elements = 10 : i64, gather_seconds_per_byte = 8.000000e-03 : f64, reduce_seconds_per_byte = 8.000000e-03 : f64}, fsdp.forecast = {activations = 300 : i64, budget = 650 : i64, compute_seconds = "6.0*M", parts = {activations = 300 : i64, "communication buffers" = 0 : i64, "gathered weights" = 200 : i64, gradients = 0 : i64, "optimizer state" = 0 : i64, other = 0 : i64, shards = 0 : i64, "whole gradients" = 0 : i64}, peak = 500 : i64, seconds = "0.0 + 9.5*M", wire = "0 + 400*M"}, fsdp.off = {"deferred products" = "no weight's gradient in the last layers is a compiled matrix product", "early gathers" = "a gather of offloaded or partitioned weights needs more than the updated shard"}, fsdp.pending = ["assign-streams"], fsdp.version = 3 : i64} {
  func.func @step(%arg0: index) {
    %c0 = arith.constant 0 : index
    %c1 = arith.constant 1 : index
    %0 = "fsdp.weight"() {bytes = 100 : i64, fqn = "a", gather_buffer = 20 : i64, offloaded_bytes = 50 : i64, reduce_buffer = 30 : i64} : () -> !fsdp.shard
    %1 = "fsdp.weight"() {bytes = 100 : i64, fqn = "b", gather_buffer = 20 : i64, offloaded_bytes = 50 : i64, reduce_buffer = 30 : i64} : () -> !fsdp.shard
    %2 = "fsdp.bucket"(%0) {decision = "keep for backward", label = "a", reason = "saves 1.5e+03 ms of link time"} : (!fsdp.shard) -> !fsdp.shard
    %3 = "fsdp.bucket"(%1) {decision = "keep for backward", label = "b", reason = "saves 1.5e+03 ms of link time"} : (!fsdp.shard) -> !fsdp.shard
    scf.for %arg1 = %c0 to %arg0 step %c1 {
      "fsdp.microbatch"(%arg1) : (index) -> ()
      %4 = "fsdp.all_gather"(%2) : (!fsdp.shard) -> !fsdp.gathering
      %5 = "fsdp.all_gather"(%3) : (!fsdp.shard) -> !fsdp.gathering
      %6 = "fsdp.wait"(%4) : (!fsdp.gathering) -> !fsdp.whole
      "fsdp.forward"(%6) {layer = "a", live = "10*N", peak = "10*N", seconds = 1.000000e+00 : f64} : (!fsdp.whole) -> ()
      %7 = "fsdp.wait"(%5) : (!fsdp.gathering) -> !fsdp.whole
      "fsdp.forward"(%7) {layer = "b", live = "20*N", peak = "20*N", seconds = 1.000000e+00 : f64} : (!fsdp.whole) -> ()
      "fsdp.loss"() {live = "20*N", peak = "20*N"} : () -> ()
      "fsdp.backward"(%7, %3) {layer = "b", live = "10*N", operandSegmentSizes = array<i32: 1, 1>, peak = "20*N + 100", seconds = 2.000000e+00 : f64} : (!fsdp.whole, !fsdp.shard) -> ()
      "fsdp.reshard"(%7) : (!fsdp.whole) -> ()
      %8 = "fsdp.reduce_scatter"(%3) : (!fsdp.shard) -> !fsdp.reducing
      "fsdp.backward"(%6, %2) {layer = "a", operandSegmentSizes = array<i32: 1, 1>, peak = "10*N + 100", seconds = 2.000000e+00 : f64} : (!fsdp.whole, !fsdp.shard) -> ()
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
module attributes {fsdp.costs = {budget = 650 : i64, copy_seconds_per_byte = 3.000000e-02 : f64, elements = 10 : i64, gather_seconds_per_byte = 8.000000e-03 : f64, reduce_seconds_per_byte = 8.000000e-03 : f64}, fsdp.forecast = {activations = 300 : i64, budget = 650 : i64, compute_seconds = "6.0*M", parts = {activations = 300 : i64, "communication buffers" = 0 : i64, "gathered weights" = 200 : i64, gradients = 0 : i64, "optimizer state" = 0 : i64, other = 0 : i64, shards = 0 : i64, "whole gradients" = 0 : i64}, peak = 500 : i64, seconds = "0.0 + 9.5*M", wire = "0 + 400*M"}, fsdp.off = {"deferred products" = "no weight's gradient in the last layers is a compiled matrix product", "early gathers" = "a gather of offloaded or partitioned weights needs more than the updated shard"}, fsdp.version = 3 : i64} {
  func.func @step(%arg0: index) {
    %c0 = arith.constant 0 : index
    %c1 = arith.constant 1 : index
    %0 = "fsdp.weight"() {bytes = 100 : i64, fqn = "a", gather_buffer = 20 : i64, offloaded_bytes = 50 : i64, reduce_buffer = 30 : i64} : () -> !fsdp.shard
    %1 = "fsdp.weight"() {bytes = 100 : i64, fqn = "b", gather_buffer = 20 : i64, offloaded_bytes = 50 : i64, reduce_buffer = 30 : i64} : () -> !fsdp.shard
    %2 = "fsdp.bucket"(%0) {decision = "keep for backward", label = "a", reason = "saves 1.5e+03 ms of link time"} : (!fsdp.shard) -> !fsdp.shard
    %3 = "fsdp.bucket"(%1) {decision = "keep for backward", label = "b", reason = "saves 1.5e+03 ms of link time"} : (!fsdp.shard) -> !fsdp.shard
    scf.for %arg1 = %c0 to %arg0 step %c1 {
      "fsdp.microbatch"(%arg1) : (index) -> ()
      %4 = "fsdp.all_gather"(%2) {copy_stream = "copy-in", stream = "gather"} : (!fsdp.shard) -> !fsdp.gathering
      %5 = "fsdp.all_gather"(%3) {copy_stream = "copy-in", stream = "gather"} : (!fsdp.shard) -> !fsdp.gathering
      %6 = "fsdp.wait"(%4) : (!fsdp.gathering) -> !fsdp.whole
      "fsdp.forward"(%6) {layer = "a", live = "10*N", peak = "10*N", seconds = 1.000000e+00 : f64} : (!fsdp.whole) -> ()
      %7 = "fsdp.wait"(%5) : (!fsdp.gathering) -> !fsdp.whole
      "fsdp.forward"(%7) {layer = "b", live = "20*N", peak = "20*N", seconds = 1.000000e+00 : f64} : (!fsdp.whole) -> ()
      "fsdp.loss"() {live = "20*N", peak = "20*N"} : () -> ()
      "fsdp.backward"(%7, %3) {layer = "b", live = "10*N", operandSegmentSizes = array<i32: 1, 1>, peak = "20*N + 100", seconds = 2.000000e+00 : f64} : (!fsdp.whole, !fsdp.shard) -> ()
      "fsdp.reshard"(%7) : (!fsdp.whole) -> ()
      %8 = "fsdp.reduce_scatter"(%3) {copy_stream = "copy-out", stream = "reduce"} : (!fsdp.shard) -> !fsdp.reducing
      "fsdp.backward"(%6, %2) {layer = "a", operandSegmentSizes = array<i32: 1, 1>, peak = "10*N + 100", seconds = 2.000000e+00 : f64} : (!fsdp.whole, !fsdp.shard) -> ()
      "fsdp.reshard"(%6) : (!fsdp.whole) -> ()
      %9 = "fsdp.reduce_scatter"(%2) {copy_stream = "copy-out", stream = "reduce"} : (!fsdp.shard) -> !fsdp.reducing
      "fsdp.wait"(%8) : (!fsdp.reducing) -> ()
      "fsdp.wait"(%9) : (!fsdp.reducing) -> ()
    }
    "fsdp.update"(%0, %1) : (!fsdp.shard, !fsdp.shard) -> ()
    return
  }
}
// -----
// After verify: no change.

// After defer-products:
module attributes {fsdp.costs = {elements = 10 : i64, gather_seconds_per_byte = 8.000000e-03 : f64, reduce_seconds_per_byte = 8.000000e-03 : f64}, fsdp.off = {"deferred products" = "no weight's gradient in the last layers is a compiled matrix product"}, fsdp.pending = ["insert-all-gathers", "insert-reduce-scatters", "place-reshards", "insert-all-reduces", "insert-recomputes", "assign-streams"], fsdp.version = 3 : i64} {
  func.func @step(%arg0: index) {
    %c0 = arith.constant 0 : index
    %c1 = arith.constant 1 : index
    %0 = "fsdp.weight"() {bytes = 100 : i64, fqn = "a", frozen} : () -> !fsdp.shard
    %1 = "fsdp.weight"() {bytes = 100 : i64, fqn = "b"} : () -> !fsdp.shard
    %2 = "fsdp.weight"() {bytes = 40 : i64, fqn = "c", frozen} : () -> !fsdp.shard
    scf.for %arg1 = %c0 to %arg0 step %c1 {
      "fsdp.microbatch"(%arg1) : (index) -> ()
      "fsdp.forward"(%0) {layer = "a", live = "10*N", peak = "10*N", seconds = 1.000000e+00 : f64} : (!fsdp.shard) -> ()
      "fsdp.forward"(%1, %2) {layer = "b", live = "20*N", peak = "20*N", seconds = 1.000000e+00 : f64} : (!fsdp.shard, !fsdp.shard) -> ()
      "fsdp.loss"() {live = "20*N", peak = "20*N"} : () -> ()
      "fsdp.backward"(%1, %2, %1) {layer = "b", live = "10*N", operandSegmentSizes = array<i32: 2, 1>, peak = "20*N + 100", seconds = 2.000000e+00 : f64} : (!fsdp.shard, !fsdp.shard, !fsdp.shard) -> ()
      "fsdp.backward"(%0) {layer = "a", operandSegmentSizes = array<i32: 1, 0>, peak = "10*N + 100", seconds = 2.000000e+00 : f64} : (!fsdp.shard) -> ()
    }
    "fsdp.update"(%1) : (!fsdp.shard) -> ()
    return
  }
}
// -----
// After bucket:
module attributes {fsdp.costs = {elements = 10 : i64, gather_seconds_per_byte = 8.000000e-03 : f64, reduce_seconds_per_byte = 8.000000e-03 : f64}, fsdp.off = {"deferred products" = "no weight's gradient in the last layers is a compiled matrix product"}, fsdp.pending = ["insert-all-gathers", "insert-reduce-scatters", "place-reshards", "insert-all-reduces", "insert-recomputes", "assign-streams"], fsdp.version = 3 : i64} {
  func.func @step(%arg0: index) {
    %c0 = arith.constant 0 : index
    %c1 = arith.constant 1 : index
    %0 = "fsdp.weight"() {bytes = 100 : i64, fqn = "a", frozen} : () -> !fsdp.shard
    %1 = "fsdp.weight"() {bytes = 100 : i64, fqn = "b"} : () -> !fsdp.shard
    %2 = "fsdp.weight"() {bytes = 40 : i64, fqn = "c", frozen} : () -> !fsdp.shard
    %3 = "fsdp.bucket"(%0) {label = "a"} : (!fsdp.shard) -> !fsdp.shard
    %4 = "fsdp.bucket"(%1) {label = "b"} : (!fsdp.shard) -> !fsdp.shard
    %5 = "fsdp.bucket"(%2) {label = "c"} : (!fsdp.shard) -> !fsdp.shard
    scf.for %arg1 = %c0 to %arg0 step %c1 {
      "fsdp.microbatch"(%arg1) : (index) -> ()
      "fsdp.forward"(%3) {layer = "a", live = "10*N", peak = "10*N", seconds = 1.000000e+00 : f64} : (!fsdp.shard) -> ()
      "fsdp.forward"(%4, %5) {layer = "b", live = "20*N", peak = "20*N", seconds = 1.000000e+00 : f64} : (!fsdp.shard, !fsdp.shard) -> ()
      "fsdp.loss"() {live = "20*N", peak = "20*N"} : () -> ()
      "fsdp.backward"(%4, %5, %4) {layer = "b", live = "10*N", operandSegmentSizes = array<i32: 2, 1>, peak = "20*N + 100", seconds = 2.000000e+00 : f64} : (!fsdp.shard, !fsdp.shard, !fsdp.shard) -> ()
      "fsdp.backward"(%3) {layer = "a", operandSegmentSizes = array<i32: 1, 0>, peak = "10*N + 100", seconds = 2.000000e+00 : f64} : (!fsdp.shard) -> ()
    }
    "fsdp.update"(%1) : (!fsdp.shard) -> ()
    return
  }
}
// -----
// After jam: no change.
// -----
// After peel: no change.
// -----
// After insert-all-gathers:
module attributes {fsdp.costs = {elements = 10 : i64, gather_seconds_per_byte = 8.000000e-03 : f64, reduce_seconds_per_byte = 8.000000e-03 : f64}, fsdp.off = {"deferred products" = "no weight's gradient in the last layers is a compiled matrix product"}, fsdp.pending = ["insert-reduce-scatters", "place-reshards", "insert-all-reduces", "insert-recomputes", "assign-streams"], fsdp.version = 3 : i64} {
  func.func @step(%arg0: index) {
    %c0 = arith.constant 0 : index
    %c1 = arith.constant 1 : index
    %0 = "fsdp.weight"() {bytes = 100 : i64, fqn = "a", frozen} : () -> !fsdp.shard
    %1 = "fsdp.weight"() {bytes = 100 : i64, fqn = "b"} : () -> !fsdp.shard
    %2 = "fsdp.weight"() {bytes = 40 : i64, fqn = "c", frozen} : () -> !fsdp.shard
    %3 = "fsdp.bucket"(%0) {label = "a"} : (!fsdp.shard) -> !fsdp.shard
    %4 = "fsdp.bucket"(%1) {label = "b"} : (!fsdp.shard) -> !fsdp.shard
    %5 = "fsdp.bucket"(%2) {label = "c"} : (!fsdp.shard) -> !fsdp.shard
    scf.for %arg1 = %c0 to %arg0 step %c1 {
      "fsdp.microbatch"(%arg1) : (index) -> ()
      %6 = "fsdp.all_gather"(%3) : (!fsdp.shard) -> !fsdp.gathering
      %7 = "fsdp.wait"(%6) : (!fsdp.gathering) -> !fsdp.whole
      "fsdp.forward"(%7) {layer = "a", live = "10*N", peak = "10*N", seconds = 1.000000e+00 : f64} : (!fsdp.whole) -> ()
      %8 = "fsdp.all_gather"(%4) : (!fsdp.shard) -> !fsdp.gathering
      %9 = "fsdp.all_gather"(%5) : (!fsdp.shard) -> !fsdp.gathering
      %10 = "fsdp.wait"(%8) : (!fsdp.gathering) -> !fsdp.whole
      %11 = "fsdp.wait"(%9) : (!fsdp.gathering) -> !fsdp.whole
      "fsdp.forward"(%10, %11) {layer = "b", live = "20*N", peak = "20*N", seconds = 1.000000e+00 : f64} : (!fsdp.whole, !fsdp.whole) -> ()
      "fsdp.loss"() {live = "20*N", peak = "20*N"} : () -> ()
      %12 = "fsdp.all_gather"(%4) : (!fsdp.shard) -> !fsdp.gathering
      %13 = "fsdp.all_gather"(%5) : (!fsdp.shard) -> !fsdp.gathering
      %14 = "fsdp.wait"(%12) : (!fsdp.gathering) -> !fsdp.whole
      %15 = "fsdp.wait"(%13) : (!fsdp.gathering) -> !fsdp.whole
      "fsdp.backward"(%14, %15, %4) {layer = "b", live = "10*N", operandSegmentSizes = array<i32: 2, 1>, peak = "20*N + 100", seconds = 2.000000e+00 : f64} : (!fsdp.whole, !fsdp.whole, !fsdp.shard) -> ()
      %16 = "fsdp.all_gather"(%3) : (!fsdp.shard) -> !fsdp.gathering
      %17 = "fsdp.wait"(%16) : (!fsdp.gathering) -> !fsdp.whole
      "fsdp.backward"(%17) {layer = "a", operandSegmentSizes = array<i32: 1, 0>, peak = "10*N + 100", seconds = 2.000000e+00 : f64} : (!fsdp.whole) -> ()
    }
    "fsdp.update"(%1) : (!fsdp.shard) -> ()
    return
  }
}
// -----
// After insert-reduce-scatters:
module attributes {fsdp.costs = {elements = 10 : i64, gather_seconds_per_byte = 8.000000e-03 : f64, reduce_seconds_per_byte = 8.000000e-03 : f64}, fsdp.off = {"deferred products" = "no weight's gradient in the last layers is a compiled matrix product"}, fsdp.pending = ["place-reshards", "insert-all-reduces", "insert-recomputes", "assign-streams"], fsdp.version = 3 : i64} {
  func.func @step(%arg0: index) {
    %c0 = arith.constant 0 : index
    %c1 = arith.constant 1 : index
    %0 = "fsdp.weight"() {bytes = 100 : i64, fqn = "a", frozen} : () -> !fsdp.shard
    %1 = "fsdp.weight"() {bytes = 100 : i64, fqn = "b"} : () -> !fsdp.shard
    %2 = "fsdp.weight"() {bytes = 40 : i64, fqn = "c", frozen} : () -> !fsdp.shard
    %3 = "fsdp.bucket"(%0) {label = "a"} : (!fsdp.shard) -> !fsdp.shard
    %4 = "fsdp.bucket"(%1) {label = "b"} : (!fsdp.shard) -> !fsdp.shard
    %5 = "fsdp.bucket"(%2) {label = "c"} : (!fsdp.shard) -> !fsdp.shard
    scf.for %arg1 = %c0 to %arg0 step %c1 {
      "fsdp.microbatch"(%arg1) : (index) -> ()
      %6 = "fsdp.all_gather"(%3) : (!fsdp.shard) -> !fsdp.gathering
      %7 = "fsdp.wait"(%6) : (!fsdp.gathering) -> !fsdp.whole
      "fsdp.forward"(%7) {layer = "a", live = "10*N", peak = "10*N", seconds = 1.000000e+00 : f64} : (!fsdp.whole) -> ()
      %8 = "fsdp.all_gather"(%4) : (!fsdp.shard) -> !fsdp.gathering
      %9 = "fsdp.all_gather"(%5) : (!fsdp.shard) -> !fsdp.gathering
      %10 = "fsdp.wait"(%8) : (!fsdp.gathering) -> !fsdp.whole
      %11 = "fsdp.wait"(%9) : (!fsdp.gathering) -> !fsdp.whole
      "fsdp.forward"(%10, %11) {layer = "b", live = "20*N", peak = "20*N", seconds = 1.000000e+00 : f64} : (!fsdp.whole, !fsdp.whole) -> ()
      "fsdp.loss"() {live = "20*N", peak = "20*N"} : () -> ()
      %12 = "fsdp.all_gather"(%4) : (!fsdp.shard) -> !fsdp.gathering
      %13 = "fsdp.all_gather"(%5) : (!fsdp.shard) -> !fsdp.gathering
      %14 = "fsdp.wait"(%12) : (!fsdp.gathering) -> !fsdp.whole
      %15 = "fsdp.wait"(%13) : (!fsdp.gathering) -> !fsdp.whole
      "fsdp.backward"(%14, %15, %4) {layer = "b", live = "10*N", operandSegmentSizes = array<i32: 2, 1>, peak = "20*N + 100", seconds = 2.000000e+00 : f64} : (!fsdp.whole, !fsdp.whole, !fsdp.shard) -> ()
      %16 = "fsdp.reduce_scatter"(%4) : (!fsdp.shard) -> !fsdp.reducing
      "fsdp.wait"(%16) : (!fsdp.reducing) -> ()
      %17 = "fsdp.all_gather"(%3) : (!fsdp.shard) -> !fsdp.gathering
      %18 = "fsdp.wait"(%17) : (!fsdp.gathering) -> !fsdp.whole
      "fsdp.backward"(%18) {layer = "a", operandSegmentSizes = array<i32: 1, 0>, peak = "10*N + 100", seconds = 2.000000e+00 : f64} : (!fsdp.whole) -> ()
    }
    "fsdp.update"(%1) : (!fsdp.shard) -> ()
    return
  }
}
// -----
// After plan:
module attributes {fsdp.costs = {elements = 10 : i64, gather_seconds_per_byte = 8.000000e-03 : f64, reduce_seconds_per_byte = 8.000000e-03 : f64}, fsdp.forecast = {activations = 300 : i64, budget = 4611686018427387904 : i64, compute_seconds = "6.0*M", parts = {activations = 300 : i64, "communication buffers" = 0 : i64, "gathered weights" = 240 : i64, gradients = 0 : i64, "optimizer state" = 0 : i64, other = 0 : i64, shards = 0 : i64, "whole gradients" = 0 : i64}, peak = 540 : i64, seconds = "0.0 + 6.920030000000001*M", wire = "0 + 340*M"}, fsdp.off = {"deferred products" = "no weight's gradient in the last layers is a compiled matrix product"}, fsdp.pending = ["place-reshards", "insert-all-reduces", "insert-recomputes", "assign-streams"], fsdp.version = 3 : i64} {
  func.func @step(%arg0: index) {
    %c0 = arith.constant 0 : index
    %c1 = arith.constant 1 : index
    %0 = "fsdp.weight"() {bytes = 100 : i64, fqn = "a", frozen} : () -> !fsdp.shard
    %1 = "fsdp.weight"() {bytes = 100 : i64, fqn = "b"} : () -> !fsdp.shard
    %2 = "fsdp.weight"() {bytes = 40 : i64, fqn = "c", frozen} : () -> !fsdp.shard
    %3 = "fsdp.bucket"(%0) {decision = "keep for backward", label = "a", reason = "saves 800 ms of link time"} : (!fsdp.shard) -> !fsdp.shard
    %4 = "fsdp.bucket"(%1) {decision = "keep for backward", label = "b", reason = "saves 800 ms of link time"} : (!fsdp.shard) -> !fsdp.shard
    %5 = "fsdp.bucket"(%2) {decision = "keep for backward", label = "c", reason = "saves 320 ms of link time"} : (!fsdp.shard) -> !fsdp.shard
    scf.for %arg1 = %c0 to %arg0 step %c1 {
      "fsdp.microbatch"(%arg1) : (index) -> ()
      %6 = "fsdp.all_gather"(%3) : (!fsdp.shard) -> !fsdp.gathering
      %7 = "fsdp.wait"(%6) : (!fsdp.gathering) -> !fsdp.whole
      "fsdp.forward"(%7) {layer = "a", live = "10*N", peak = "10*N", seconds = 1.000000e+00 : f64} : (!fsdp.whole) -> ()
      %8 = "fsdp.all_gather"(%4) {ahead = 1 : i64} : (!fsdp.shard) -> !fsdp.gathering
      %9 = "fsdp.all_gather"(%5) {ahead = 1 : i64} : (!fsdp.shard) -> !fsdp.gathering
      %10 = "fsdp.wait"(%8) : (!fsdp.gathering) -> !fsdp.whole
      %11 = "fsdp.wait"(%9) : (!fsdp.gathering) -> !fsdp.whole
      "fsdp.forward"(%10, %11) {layer = "b", live = "20*N", peak = "20*N", seconds = 1.000000e+00 : f64} : (!fsdp.whole, !fsdp.whole) -> ()
      "fsdp.loss"() {live = "20*N", peak = "20*N"} : () -> ()
      %12 = "fsdp.all_gather"(%4) {keep = true} : (!fsdp.shard) -> !fsdp.gathering
      %13 = "fsdp.all_gather"(%5) {keep = true} : (!fsdp.shard) -> !fsdp.gathering
      %14 = "fsdp.wait"(%12) : (!fsdp.gathering) -> !fsdp.whole
      %15 = "fsdp.wait"(%13) : (!fsdp.gathering) -> !fsdp.whole
      "fsdp.backward"(%14, %15, %4) {layer = "b", live = "10*N", operandSegmentSizes = array<i32: 2, 1>, peak = "20*N + 100", seconds = 2.000000e+00 : f64} : (!fsdp.whole, !fsdp.whole, !fsdp.shard) -> ()
      %16 = "fsdp.reduce_scatter"(%4) {behind = 1 : i64} : (!fsdp.shard) -> !fsdp.reducing
      "fsdp.wait"(%16) : (!fsdp.reducing) -> ()
      %17 = "fsdp.all_gather"(%3) {keep = true} : (!fsdp.shard) -> !fsdp.gathering
      %18 = "fsdp.wait"(%17) : (!fsdp.gathering) -> !fsdp.whole
      "fsdp.backward"(%18) {layer = "a", operandSegmentSizes = array<i32: 1, 0>, peak = "10*N + 100", seconds = 2.000000e+00 : f64} : (!fsdp.whole) -> ()
    }
    "fsdp.update"(%1) : (!fsdp.shard) -> ()
    return
  }
}
// -----
// After keep-weights:
module attributes {fsdp.costs = {elements = 10 : i64, gather_seconds_per_byte = 8.000000e-03 : f64, reduce_seconds_per_byte = 8.000000e-03 : f64}, fsdp.forecast = {activations = 300 : i64, budget = 4611686018427387904 : i64, compute_seconds = "6.0*M", parts = {activations = 300 : i64, "communication buffers" = 0 : i64, "gathered weights" = 240 : i64, gradients = 0 : i64, "optimizer state" = 0 : i64, other = 0 : i64, shards = 0 : i64, "whole gradients" = 0 : i64}, peak = 540 : i64, seconds = "0.0 + 6.920030000000001*M", wire = "0 + 340*M"}, fsdp.off = {"deferred products" = "no weight's gradient in the last layers is a compiled matrix product"}, fsdp.pending = ["place-reshards", "insert-all-reduces", "insert-recomputes", "assign-streams"], fsdp.version = 3 : i64} {
  func.func @step(%arg0: index) {
    %c0 = arith.constant 0 : index
    %c1 = arith.constant 1 : index
    %0 = "fsdp.weight"() {bytes = 100 : i64, fqn = "a", frozen} : () -> !fsdp.shard
    %1 = "fsdp.weight"() {bytes = 100 : i64, fqn = "b"} : () -> !fsdp.shard
    %2 = "fsdp.weight"() {bytes = 40 : i64, fqn = "c", frozen} : () -> !fsdp.shard
    %3 = "fsdp.bucket"(%0) {decision = "keep for backward", label = "a", reason = "saves 800 ms of link time"} : (!fsdp.shard) -> !fsdp.shard
    %4 = "fsdp.bucket"(%1) {decision = "keep for backward", label = "b", reason = "saves 800 ms of link time"} : (!fsdp.shard) -> !fsdp.shard
    %5 = "fsdp.bucket"(%2) {decision = "keep for backward", label = "c", reason = "saves 320 ms of link time"} : (!fsdp.shard) -> !fsdp.shard
    scf.for %arg1 = %c0 to %arg0 step %c1 {
      "fsdp.microbatch"(%arg1) : (index) -> ()
      %6 = "fsdp.all_gather"(%3) : (!fsdp.shard) -> !fsdp.gathering
      %7 = "fsdp.wait"(%6) : (!fsdp.gathering) -> !fsdp.whole
      "fsdp.forward"(%7) {layer = "a", live = "10*N", peak = "10*N", seconds = 1.000000e+00 : f64} : (!fsdp.whole) -> ()
      %8 = "fsdp.all_gather"(%4) {ahead = 1 : i64} : (!fsdp.shard) -> !fsdp.gathering
      %9 = "fsdp.all_gather"(%5) {ahead = 1 : i64} : (!fsdp.shard) -> !fsdp.gathering
      %10 = "fsdp.wait"(%8) : (!fsdp.gathering) -> !fsdp.whole
      %11 = "fsdp.wait"(%9) : (!fsdp.gathering) -> !fsdp.whole
      "fsdp.forward"(%10, %11) {layer = "b", live = "20*N", peak = "20*N", seconds = 1.000000e+00 : f64} : (!fsdp.whole, !fsdp.whole) -> ()
      "fsdp.loss"() {live = "20*N", peak = "20*N"} : () -> ()
      "fsdp.backward"(%10, %11, %4) {layer = "b", live = "10*N", operandSegmentSizes = array<i32: 2, 1>, peak = "20*N + 100", seconds = 2.000000e+00 : f64} : (!fsdp.whole, !fsdp.whole, !fsdp.shard) -> ()
      %12 = "fsdp.reduce_scatter"(%4) {behind = 1 : i64} : (!fsdp.shard) -> !fsdp.reducing
      "fsdp.wait"(%12) : (!fsdp.reducing) -> ()
      "fsdp.backward"(%7) {layer = "a", operandSegmentSizes = array<i32: 1, 0>, peak = "10*N + 100", seconds = 2.000000e+00 : f64} : (!fsdp.whole) -> ()
    }
    "fsdp.update"(%1) : (!fsdp.shard) -> ()
    return
  }
}
// -----
// After hoist-gathers: no change.
// -----
// After sink-reduce-scatters: no change.
// -----
// After place-reshards:
module attributes {fsdp.costs = {elements = 10 : i64, gather_seconds_per_byte = 8.000000e-03 : f64, reduce_seconds_per_byte = 8.000000e-03 : f64}, fsdp.forecast = {activations = 300 : i64, budget = 4611686018427387904 : i64, compute_seconds = "6.0*M", parts = {activations = 300 : i64, "communication buffers" = 0 : i64, "gathered weights" = 240 : i64, gradients = 0 : i64, "optimizer state" = 0 : i64, other = 0 : i64, shards = 0 : i64, "whole gradients" = 0 : i64}, peak = 540 : i64, seconds = "0.0 + 6.920030000000001*M", wire = "0 + 340*M"}, fsdp.off = {"deferred products" = "no weight's gradient in the last layers is a compiled matrix product"}, fsdp.pending = ["insert-all-reduces", "insert-recomputes", "assign-streams"], fsdp.version = 3 : i64} {
  func.func @step(%arg0: index) {
    %c0 = arith.constant 0 : index
    %c1 = arith.constant 1 : index
    %0 = "fsdp.weight"() {bytes = 100 : i64, fqn = "a", frozen} : () -> !fsdp.shard
    %1 = "fsdp.weight"() {bytes = 100 : i64, fqn = "b"} : () -> !fsdp.shard
    %2 = "fsdp.weight"() {bytes = 40 : i64, fqn = "c", frozen} : () -> !fsdp.shard
    %3 = "fsdp.bucket"(%0) {decision = "keep for backward", label = "a", reason = "saves 800 ms of link time"} : (!fsdp.shard) -> !fsdp.shard
    %4 = "fsdp.bucket"(%1) {decision = "keep for backward", label = "b", reason = "saves 800 ms of link time"} : (!fsdp.shard) -> !fsdp.shard
    %5 = "fsdp.bucket"(%2) {decision = "keep for backward", label = "c", reason = "saves 320 ms of link time"} : (!fsdp.shard) -> !fsdp.shard
    scf.for %arg1 = %c0 to %arg0 step %c1 {
      "fsdp.microbatch"(%arg1) : (index) -> ()
      %6 = "fsdp.all_gather"(%3) : (!fsdp.shard) -> !fsdp.gathering
      %7 = "fsdp.wait"(%6) : (!fsdp.gathering) -> !fsdp.whole
      "fsdp.forward"(%7) {layer = "a", live = "10*N", peak = "10*N", seconds = 1.000000e+00 : f64} : (!fsdp.whole) -> ()
      %8 = "fsdp.all_gather"(%4) {ahead = 1 : i64} : (!fsdp.shard) -> !fsdp.gathering
      %9 = "fsdp.all_gather"(%5) {ahead = 1 : i64} : (!fsdp.shard) -> !fsdp.gathering
      %10 = "fsdp.wait"(%8) : (!fsdp.gathering) -> !fsdp.whole
      %11 = "fsdp.wait"(%9) : (!fsdp.gathering) -> !fsdp.whole
      "fsdp.forward"(%10, %11) {layer = "b", live = "20*N", peak = "20*N", seconds = 1.000000e+00 : f64} : (!fsdp.whole, !fsdp.whole) -> ()
      "fsdp.loss"() {live = "20*N", peak = "20*N"} : () -> ()
      "fsdp.backward"(%10, %11, %4) {layer = "b", live = "10*N", operandSegmentSizes = array<i32: 2, 1>, peak = "20*N + 100", seconds = 2.000000e+00 : f64} : (!fsdp.whole, !fsdp.whole, !fsdp.shard) -> ()
      "fsdp.reshard"(%10) : (!fsdp.whole) -> ()
      "fsdp.reshard"(%11) : (!fsdp.whole) -> ()
      %12 = "fsdp.reduce_scatter"(%4) {behind = 1 : i64} : (!fsdp.shard) -> !fsdp.reducing
      "fsdp.wait"(%12) : (!fsdp.reducing) -> ()
      "fsdp.backward"(%7) {layer = "a", operandSegmentSizes = array<i32: 1, 0>, peak = "10*N + 100", seconds = 2.000000e+00 : f64} : (!fsdp.whole) -> ()
      "fsdp.reshard"(%7) : (!fsdp.whole) -> ()
    }
    "fsdp.update"(%1) : (!fsdp.shard) -> ()
    return
  }
}
// -----
// After prefetch:
module attributes {fsdp.costs = {elements = 10 : i64, gather_seconds_per_byte = 8.000000e-03 : f64, reduce_seconds_per_byte = 8.000000e-03 : f64}, fsdp.forecast = {activations = 300 : i64, budget = 4611686018427387904 : i64, compute_seconds = "6.0*M", parts = {activations = 300 : i64, "communication buffers" = 0 : i64, "gathered weights" = 240 : i64, gradients = 0 : i64, "optimizer state" = 0 : i64, other = 0 : i64, shards = 0 : i64, "whole gradients" = 0 : i64}, peak = 540 : i64, seconds = "0.0 + 6.920030000000001*M", wire = "0 + 340*M"}, fsdp.off = {"deferred products" = "no weight's gradient in the last layers is a compiled matrix product"}, fsdp.pending = ["insert-all-reduces", "insert-recomputes", "assign-streams"], fsdp.version = 3 : i64} {
  func.func @step(%arg0: index) {
    %c0 = arith.constant 0 : index
    %c1 = arith.constant 1 : index
    %0 = "fsdp.weight"() {bytes = 100 : i64, fqn = "a", frozen} : () -> !fsdp.shard
    %1 = "fsdp.weight"() {bytes = 100 : i64, fqn = "b"} : () -> !fsdp.shard
    %2 = "fsdp.weight"() {bytes = 40 : i64, fqn = "c", frozen} : () -> !fsdp.shard
    %3 = "fsdp.bucket"(%0) {decision = "keep for backward", label = "a", reason = "saves 800 ms of link time"} : (!fsdp.shard) -> !fsdp.shard
    %4 = "fsdp.bucket"(%1) {decision = "keep for backward", label = "b", reason = "saves 800 ms of link time"} : (!fsdp.shard) -> !fsdp.shard
    %5 = "fsdp.bucket"(%2) {decision = "keep for backward", label = "c", reason = "saves 320 ms of link time"} : (!fsdp.shard) -> !fsdp.shard
    scf.for %arg1 = %c0 to %arg0 step %c1 {
      "fsdp.microbatch"(%arg1) : (index) -> ()
      %6 = "fsdp.all_gather"(%3) : (!fsdp.shard) -> !fsdp.gathering
      %7 = "fsdp.all_gather"(%4) : (!fsdp.shard) -> !fsdp.gathering
      %8 = "fsdp.all_gather"(%5) : (!fsdp.shard) -> !fsdp.gathering
      %9 = "fsdp.wait"(%6) : (!fsdp.gathering) -> !fsdp.whole
      "fsdp.forward"(%9) {layer = "a", live = "10*N", peak = "10*N", seconds = 1.000000e+00 : f64} : (!fsdp.whole) -> ()
      %10 = "fsdp.wait"(%7) : (!fsdp.gathering) -> !fsdp.whole
      %11 = "fsdp.wait"(%8) : (!fsdp.gathering) -> !fsdp.whole
      "fsdp.forward"(%10, %11) {layer = "b", live = "20*N", peak = "20*N", seconds = 1.000000e+00 : f64} : (!fsdp.whole, !fsdp.whole) -> ()
      "fsdp.loss"() {live = "20*N", peak = "20*N"} : () -> ()
      "fsdp.backward"(%10, %11, %4) {layer = "b", live = "10*N", operandSegmentSizes = array<i32: 2, 1>, peak = "20*N + 100", seconds = 2.000000e+00 : f64} : (!fsdp.whole, !fsdp.whole, !fsdp.shard) -> ()
      "fsdp.reshard"(%10) : (!fsdp.whole) -> ()
      "fsdp.reshard"(%11) : (!fsdp.whole) -> ()
      %12 = "fsdp.reduce_scatter"(%4) {behind = 1 : i64} : (!fsdp.shard) -> !fsdp.reducing
      "fsdp.wait"(%12) : (!fsdp.reducing) -> ()
      "fsdp.backward"(%9) {layer = "a", operandSegmentSizes = array<i32: 1, 0>, peak = "10*N + 100", seconds = 2.000000e+00 : f64} : (!fsdp.whole) -> ()
      "fsdp.reshard"(%9) : (!fsdp.whole) -> ()
    }
    "fsdp.update"(%1) : (!fsdp.shard) -> ()
    return
  }
}
// -----
// After overlap-reductions:
module attributes {fsdp.costs = {elements = 10 : i64, gather_seconds_per_byte = 8.000000e-03 : f64, reduce_seconds_per_byte = 8.000000e-03 : f64}, fsdp.forecast = {activations = 300 : i64, budget = 4611686018427387904 : i64, compute_seconds = "6.0*M", parts = {activations = 300 : i64, "communication buffers" = 0 : i64, "gathered weights" = 240 : i64, gradients = 0 : i64, "optimizer state" = 0 : i64, other = 0 : i64, shards = 0 : i64, "whole gradients" = 0 : i64}, peak = 540 : i64, seconds = "0.0 + 6.920030000000001*M", wire = "0 + 340*M"}, fsdp.off = {"deferred products" = "no weight's gradient in the last layers is a compiled matrix product"}, fsdp.pending = ["insert-all-reduces", "insert-recomputes", "assign-streams"], fsdp.version = 3 : i64} {
  func.func @step(%arg0: index) {
    %c0 = arith.constant 0 : index
    %c1 = arith.constant 1 : index
    %0 = "fsdp.weight"() {bytes = 100 : i64, fqn = "a", frozen} : () -> !fsdp.shard
    %1 = "fsdp.weight"() {bytes = 100 : i64, fqn = "b"} : () -> !fsdp.shard
    %2 = "fsdp.weight"() {bytes = 40 : i64, fqn = "c", frozen} : () -> !fsdp.shard
    %3 = "fsdp.bucket"(%0) {decision = "keep for backward", label = "a", reason = "saves 800 ms of link time"} : (!fsdp.shard) -> !fsdp.shard
    %4 = "fsdp.bucket"(%1) {decision = "keep for backward", label = "b", reason = "saves 800 ms of link time"} : (!fsdp.shard) -> !fsdp.shard
    %5 = "fsdp.bucket"(%2) {decision = "keep for backward", label = "c", reason = "saves 320 ms of link time"} : (!fsdp.shard) -> !fsdp.shard
    scf.for %arg1 = %c0 to %arg0 step %c1 {
      "fsdp.microbatch"(%arg1) : (index) -> ()
      %6 = "fsdp.all_gather"(%3) : (!fsdp.shard) -> !fsdp.gathering
      %7 = "fsdp.all_gather"(%4) : (!fsdp.shard) -> !fsdp.gathering
      %8 = "fsdp.all_gather"(%5) : (!fsdp.shard) -> !fsdp.gathering
      %9 = "fsdp.wait"(%6) : (!fsdp.gathering) -> !fsdp.whole
      "fsdp.forward"(%9) {layer = "a", live = "10*N", peak = "10*N", seconds = 1.000000e+00 : f64} : (!fsdp.whole) -> ()
      %10 = "fsdp.wait"(%7) : (!fsdp.gathering) -> !fsdp.whole
      %11 = "fsdp.wait"(%8) : (!fsdp.gathering) -> !fsdp.whole
      "fsdp.forward"(%10, %11) {layer = "b", live = "20*N", peak = "20*N", seconds = 1.000000e+00 : f64} : (!fsdp.whole, !fsdp.whole) -> ()
      "fsdp.loss"() {live = "20*N", peak = "20*N"} : () -> ()
      "fsdp.backward"(%10, %11, %4) {layer = "b", live = "10*N", operandSegmentSizes = array<i32: 2, 1>, peak = "20*N + 100", seconds = 2.000000e+00 : f64} : (!fsdp.whole, !fsdp.whole, !fsdp.shard) -> ()
      "fsdp.reshard"(%10) : (!fsdp.whole) -> ()
      "fsdp.reshard"(%11) : (!fsdp.whole) -> ()
      %12 = "fsdp.reduce_scatter"(%4) : (!fsdp.shard) -> !fsdp.reducing
      "fsdp.backward"(%9) {layer = "a", operandSegmentSizes = array<i32: 1, 0>, peak = "10*N + 100", seconds = 2.000000e+00 : f64} : (!fsdp.whole) -> ()
      "fsdp.reshard"(%9) : (!fsdp.whole) -> ()
      "fsdp.wait"(%12) : (!fsdp.reducing) -> ()
    }
    "fsdp.update"(%1) : (!fsdp.shard) -> ()
    return
  }
}
// -----
// After insert-all-reduces:
module attributes {fsdp.costs = {elements = 10 : i64, gather_seconds_per_byte = 8.000000e-03 : f64, reduce_seconds_per_byte = 8.000000e-03 : f64}, fsdp.forecast = {activations = 300 : i64, budget = 4611686018427387904 : i64, compute_seconds = "6.0*M", parts = {activations = 300 : i64, "communication buffers" = 0 : i64, "gathered weights" = 240 : i64, gradients = 0 : i64, "optimizer state" = 0 : i64, other = 0 : i64, shards = 0 : i64, "whole gradients" = 0 : i64}, peak = 540 : i64, seconds = "0.0 + 6.920030000000001*M", wire = "0 + 340*M"}, fsdp.off = {"deferred products" = "no weight's gradient in the last layers is a compiled matrix product"}, fsdp.pending = ["insert-recomputes", "assign-streams"], fsdp.version = 3 : i64} {
  func.func @step(%arg0: index) {
    %c0 = arith.constant 0 : index
    %c1 = arith.constant 1 : index
    %0 = "fsdp.weight"() {bytes = 100 : i64, fqn = "a", frozen} : () -> !fsdp.shard
    %1 = "fsdp.weight"() {bytes = 100 : i64, fqn = "b"} : () -> !fsdp.shard
    %2 = "fsdp.weight"() {bytes = 40 : i64, fqn = "c", frozen} : () -> !fsdp.shard
    %3 = "fsdp.bucket"(%0) {decision = "keep for backward", label = "a", reason = "saves 800 ms of link time"} : (!fsdp.shard) -> !fsdp.shard
    %4 = "fsdp.bucket"(%1) {decision = "keep for backward", label = "b", reason = "saves 800 ms of link time"} : (!fsdp.shard) -> !fsdp.shard
    %5 = "fsdp.bucket"(%2) {decision = "keep for backward", label = "c", reason = "saves 320 ms of link time"} : (!fsdp.shard) -> !fsdp.shard
    scf.for %arg1 = %c0 to %arg0 step %c1 {
      "fsdp.microbatch"(%arg1) : (index) -> ()
      %6 = "fsdp.all_gather"(%3) : (!fsdp.shard) -> !fsdp.gathering
      %7 = "fsdp.all_gather"(%4) : (!fsdp.shard) -> !fsdp.gathering
      %8 = "fsdp.all_gather"(%5) : (!fsdp.shard) -> !fsdp.gathering
      %9 = "fsdp.wait"(%6) : (!fsdp.gathering) -> !fsdp.whole
      "fsdp.forward"(%9) {layer = "a", live = "10*N", peak = "10*N", seconds = 1.000000e+00 : f64} : (!fsdp.whole) -> ()
      %10 = "fsdp.wait"(%7) : (!fsdp.gathering) -> !fsdp.whole
      %11 = "fsdp.wait"(%8) : (!fsdp.gathering) -> !fsdp.whole
      "fsdp.forward"(%10, %11) {layer = "b", live = "20*N", peak = "20*N", seconds = 1.000000e+00 : f64} : (!fsdp.whole, !fsdp.whole) -> ()
      "fsdp.loss"() {live = "20*N", peak = "20*N"} : () -> ()
      "fsdp.backward"(%10, %11, %4) {layer = "b", live = "10*N", operandSegmentSizes = array<i32: 2, 1>, peak = "20*N + 100", seconds = 2.000000e+00 : f64} : (!fsdp.whole, !fsdp.whole, !fsdp.shard) -> ()
      "fsdp.reshard"(%10) : (!fsdp.whole) -> ()
      "fsdp.reshard"(%11) : (!fsdp.whole) -> ()
      %12 = "fsdp.reduce_scatter"(%4) : (!fsdp.shard) -> !fsdp.reducing
      "fsdp.backward"(%9) {layer = "a", operandSegmentSizes = array<i32: 1, 0>, peak = "10*N + 100", seconds = 2.000000e+00 : f64} : (!fsdp.whole) -> ()
      "fsdp.reshard"(%9) : (!fsdp.whole) -> ()
      "fsdp.wait"(%12) : (!fsdp.reducing) -> ()
    }
    "fsdp.update"(%1) : (!fsdp.shard) -> ()
    return
  }
}
// -----
// After apply-reshard-settings: no change.
// -----
// After insert-recomputes:
module attributes {fsdp.costs = {elements = 10 : i64, gather_seconds_per_byte = 8.000000e-03 : f64, reduce_seconds_per_byte = 8.000000e-03 : f64}, fsdp.forecast = {activations = 300 : i64, budget = 4611686018427387904 : i64, compute_seconds = "6.0*M", parts = {activations = 300 : i64, "communication buffers" = 0 : i64, "gathered weights" = 240 : i64, gradients = 0 : i64, "optimizer state" = 0 : i64, other = 0 : i64, shards = 0 : i64, "whole gradients" = 0 : i64}, peak = 540 : i64, seconds = "0.0 + 6.920030000000001*M", wire = "0 + 340*M"}, fsdp.off = {"deferred products" = "no weight's gradient in the last layers is a compiled matrix product"}, fsdp.pending = ["assign-streams"], fsdp.version = 3 : i64} {
  func.func @step(%arg0: index) {
    %c0 = arith.constant 0 : index
    %c1 = arith.constant 1 : index
    %0 = "fsdp.weight"() {bytes = 100 : i64, fqn = "a", frozen} : () -> !fsdp.shard
    %1 = "fsdp.weight"() {bytes = 100 : i64, fqn = "b"} : () -> !fsdp.shard
    %2 = "fsdp.weight"() {bytes = 40 : i64, fqn = "c", frozen} : () -> !fsdp.shard
    %3 = "fsdp.bucket"(%0) {decision = "keep for backward", label = "a", reason = "saves 800 ms of link time"} : (!fsdp.shard) -> !fsdp.shard
    %4 = "fsdp.bucket"(%1) {decision = "keep for backward", label = "b", reason = "saves 800 ms of link time"} : (!fsdp.shard) -> !fsdp.shard
    %5 = "fsdp.bucket"(%2) {decision = "keep for backward", label = "c", reason = "saves 320 ms of link time"} : (!fsdp.shard) -> !fsdp.shard
    scf.for %arg1 = %c0 to %arg0 step %c1 {
      "fsdp.microbatch"(%arg1) : (index) -> ()
      %6 = "fsdp.all_gather"(%3) : (!fsdp.shard) -> !fsdp.gathering
      %7 = "fsdp.all_gather"(%4) : (!fsdp.shard) -> !fsdp.gathering
      %8 = "fsdp.all_gather"(%5) : (!fsdp.shard) -> !fsdp.gathering
      %9 = "fsdp.wait"(%6) : (!fsdp.gathering) -> !fsdp.whole
      "fsdp.forward"(%9) {layer = "a", live = "10*N", peak = "10*N", seconds = 1.000000e+00 : f64} : (!fsdp.whole) -> ()
      %10 = "fsdp.wait"(%7) : (!fsdp.gathering) -> !fsdp.whole
      %11 = "fsdp.wait"(%8) : (!fsdp.gathering) -> !fsdp.whole
      "fsdp.forward"(%10, %11) {layer = "b", live = "20*N", peak = "20*N", seconds = 1.000000e+00 : f64} : (!fsdp.whole, !fsdp.whole) -> ()
      "fsdp.loss"() {live = "20*N", peak = "20*N"} : () -> ()
      "fsdp.backward"(%10, %11, %4) {layer = "b", live = "10*N", operandSegmentSizes = array<i32: 2, 1>, peak = "20*N + 100", seconds = 2.000000e+00 : f64} : (!fsdp.whole, !fsdp.whole, !fsdp.shard) -> ()
      "fsdp.reshard"(%10) : (!fsdp.whole) -> ()
      "fsdp.reshard"(%11) : (!fsdp.whole) -> ()
      %12 = "fsdp.reduce_scatter"(%4) : (!fsdp.shard) -> !fsdp.reducing
      "fsdp.backward"(%9) {layer = "a", operandSegmentSizes = array<i32: 1, 0>, peak = "10*N + 100", seconds = 2.000000e+00 : f64} : (!fsdp.whole) -> ()
      "fsdp.reshard"(%9) : (!fsdp.whole) -> ()
      "fsdp.wait"(%12) : (!fsdp.reducing) -> ()
    }
    "fsdp.update"(%1) : (!fsdp.shard) -> ()
    return
  }
}
// -----
// After gather-early:
module attributes {fsdp.costs = {elements = 10 : i64, gather_seconds_per_byte = 8.000000e-03 : f64, reduce_seconds_per_byte = 8.000000e-03 : f64}, fsdp.forecast = {activations = 300 : i64, budget = 4611686018427387904 : i64, compute_seconds = "6.0*M", parts = {activations = 300 : i64, "communication buffers" = 0 : i64, "gathered weights" = 240 : i64, gradients = 0 : i64, "optimizer state" = 0 : i64, other = 0 : i64, shards = 0 : i64, "whole gradients" = 0 : i64}, peak = 540 : i64, seconds = "0.0 + 6.920030000000001*M", wire = "0 + 340*M"}, fsdp.off = {"deferred products" = "no weight's gradient in the last layers is a compiled matrix product", "early gathers" = "the optimizer's step has not been timed"}, fsdp.pending = ["assign-streams"], fsdp.version = 3 : i64} {
  func.func @step(%arg0: index) {
    %c0 = arith.constant 0 : index
    %c1 = arith.constant 1 : index
    %0 = "fsdp.weight"() {bytes = 100 : i64, fqn = "a", frozen} : () -> !fsdp.shard
    %1 = "fsdp.weight"() {bytes = 100 : i64, fqn = "b"} : () -> !fsdp.shard
    %2 = "fsdp.weight"() {bytes = 40 : i64, fqn = "c", frozen} : () -> !fsdp.shard
    %3 = "fsdp.bucket"(%0) {decision = "keep for backward", label = "a", reason = "saves 800 ms of link time"} : (!fsdp.shard) -> !fsdp.shard
    %4 = "fsdp.bucket"(%1) {decision = "keep for backward", label = "b", reason = "saves 800 ms of link time"} : (!fsdp.shard) -> !fsdp.shard
    %5 = "fsdp.bucket"(%2) {decision = "keep for backward", label = "c", reason = "saves 320 ms of link time"} : (!fsdp.shard) -> !fsdp.shard
    scf.for %arg1 = %c0 to %arg0 step %c1 {
      "fsdp.microbatch"(%arg1) : (index) -> ()
      %6 = "fsdp.all_gather"(%3) : (!fsdp.shard) -> !fsdp.gathering
      %7 = "fsdp.all_gather"(%4) : (!fsdp.shard) -> !fsdp.gathering
      %8 = "fsdp.all_gather"(%5) : (!fsdp.shard) -> !fsdp.gathering
      %9 = "fsdp.wait"(%6) : (!fsdp.gathering) -> !fsdp.whole
      "fsdp.forward"(%9) {layer = "a", live = "10*N", peak = "10*N", seconds = 1.000000e+00 : f64} : (!fsdp.whole) -> ()
      %10 = "fsdp.wait"(%7) : (!fsdp.gathering) -> !fsdp.whole
      %11 = "fsdp.wait"(%8) : (!fsdp.gathering) -> !fsdp.whole
      "fsdp.forward"(%10, %11) {layer = "b", live = "20*N", peak = "20*N", seconds = 1.000000e+00 : f64} : (!fsdp.whole, !fsdp.whole) -> ()
      "fsdp.loss"() {live = "20*N", peak = "20*N"} : () -> ()
      "fsdp.backward"(%10, %11, %4) {layer = "b", live = "10*N", operandSegmentSizes = array<i32: 2, 1>, peak = "20*N + 100", seconds = 2.000000e+00 : f64} : (!fsdp.whole, !fsdp.whole, !fsdp.shard) -> ()
      "fsdp.reshard"(%10) : (!fsdp.whole) -> ()
      "fsdp.reshard"(%11) : (!fsdp.whole) -> ()
      %12 = "fsdp.reduce_scatter"(%4) : (!fsdp.shard) -> !fsdp.reducing
      "fsdp.backward"(%9) {layer = "a", operandSegmentSizes = array<i32: 1, 0>, peak = "10*N + 100", seconds = 2.000000e+00 : f64} : (!fsdp.whole) -> ()
      "fsdp.reshard"(%9) : (!fsdp.whole) -> ()
      "fsdp.wait"(%12) : (!fsdp.reducing) -> ()
    }
    "fsdp.update"(%1) : (!fsdp.shard) -> ()
    return
  }
}
// -----
// After assign-streams:
module attributes {fsdp.costs = {elements = 10 : i64, gather_seconds_per_byte = 8.000000e-03 : f64, reduce_seconds_per_byte = 8.000000e-03 : f64}, fsdp.forecast = {activations = 300 : i64, budget = 4611686018427387904 : i64, compute_seconds = "6.0*M", parts = {activations = 300 : i64, "communication buffers" = 0 : i64, "gathered weights" = 240 : i64, gradients = 0 : i64, "optimizer state" = 0 : i64, other = 0 : i64, shards = 0 : i64, "whole gradients" = 0 : i64}, peak = 540 : i64, seconds = "0.0 + 6.920030000000001*M", wire = "0 + 340*M"}, fsdp.off = {"deferred products" = "no weight's gradient in the last layers is a compiled matrix product", "early gathers" = "the optimizer's step has not been timed"}, fsdp.version = 3 : i64} {
  func.func @step(%arg0: index) {
    %c0 = arith.constant 0 : index
    %c1 = arith.constant 1 : index
    %0 = "fsdp.weight"() {bytes = 100 : i64, fqn = "a", frozen} : () -> !fsdp.shard
    %1 = "fsdp.weight"() {bytes = 100 : i64, fqn = "b"} : () -> !fsdp.shard
    %2 = "fsdp.weight"() {bytes = 40 : i64, fqn = "c", frozen} : () -> !fsdp.shard
    %3 = "fsdp.bucket"(%0) {decision = "keep for backward", label = "a", reason = "saves 800 ms of link time"} : (!fsdp.shard) -> !fsdp.shard
    %4 = "fsdp.bucket"(%1) {decision = "keep for backward", label = "b", reason = "saves 800 ms of link time"} : (!fsdp.shard) -> !fsdp.shard
    %5 = "fsdp.bucket"(%2) {decision = "keep for backward", label = "c", reason = "saves 320 ms of link time"} : (!fsdp.shard) -> !fsdp.shard
    scf.for %arg1 = %c0 to %arg0 step %c1 {
      "fsdp.microbatch"(%arg1) : (index) -> ()
      %6 = "fsdp.all_gather"(%3) {stream = "gather"} : (!fsdp.shard) -> !fsdp.gathering
      %7 = "fsdp.all_gather"(%4) {stream = "gather"} : (!fsdp.shard) -> !fsdp.gathering
      %8 = "fsdp.all_gather"(%5) {stream = "gather"} : (!fsdp.shard) -> !fsdp.gathering
      %9 = "fsdp.wait"(%6) : (!fsdp.gathering) -> !fsdp.whole
      "fsdp.forward"(%9) {layer = "a", live = "10*N", peak = "10*N", seconds = 1.000000e+00 : f64} : (!fsdp.whole) -> ()
      %10 = "fsdp.wait"(%7) : (!fsdp.gathering) -> !fsdp.whole
      %11 = "fsdp.wait"(%8) : (!fsdp.gathering) -> !fsdp.whole
      "fsdp.forward"(%10, %11) {layer = "b", live = "20*N", peak = "20*N", seconds = 1.000000e+00 : f64} : (!fsdp.whole, !fsdp.whole) -> ()
      "fsdp.loss"() {live = "20*N", peak = "20*N"} : () -> ()
      "fsdp.backward"(%10, %11, %4) {layer = "b", live = "10*N", operandSegmentSizes = array<i32: 2, 1>, peak = "20*N + 100", seconds = 2.000000e+00 : f64} : (!fsdp.whole, !fsdp.whole, !fsdp.shard) -> ()
      "fsdp.reshard"(%10) : (!fsdp.whole) -> ()
      "fsdp.reshard"(%11) : (!fsdp.whole) -> ()
      %12 = "fsdp.reduce_scatter"(%4) {stream = "reduce"} : (!fsdp.shard) -> !fsdp.reducing
      "fsdp.backward"(%9) {layer = "a", operandSegmentSizes = array<i32: 1, 0>, peak = "10*N + 100", seconds = 2.000000e+00 : f64} : (!fsdp.whole) -> ()
      "fsdp.reshard"(%9) : (!fsdp.whole) -> ()
      "fsdp.wait"(%12) : (!fsdp.reducing) -> ()
    }
    "fsdp.update"(%1) : (!fsdp.shard) -> ()
    return
  }
}
// -----
// After verify: no change.

// After defer-products:
module attributes {fsdp.costs = {all_reduce_latency = 2.500000e-01 : f64, elements = 10 : i64, gather_seconds_per_byte = 8.000000e-03 : f64, ranks = 4 : i64, reduce_seconds_per_byte = 8.000000e-03 : f64}, fsdp.off = {"deferred products" = "no weight's gradient in the last layers is a compiled matrix product"}, fsdp.pending = ["insert-all-gathers", "insert-reduce-scatters", "place-reshards", "insert-all-reduces", "insert-recomputes", "assign-streams"], fsdp.version = 3 : i64} {
  func.func @step(%arg0: index) {
    %c0 = arith.constant 0 : index
    %c1 = arith.constant 1 : index
    %0 = "fsdp.weight"() {bytes = 100 : i64, fqn = "a", keep = false, replicas = 2 : i64, reshard_to = 2 : i64} : () -> !fsdp.shard
    %1 = "fsdp.weight"() {bytes = 100 : i64, fqn = "b", keep = false, replicas = 2 : i64, reshard_to = 2 : i64} : () -> !fsdp.shard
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
module attributes {fsdp.costs = {all_reduce_latency = 2.500000e-01 : f64, elements = 10 : i64, gather_seconds_per_byte = 8.000000e-03 : f64, ranks = 4 : i64, reduce_seconds_per_byte = 8.000000e-03 : f64}, fsdp.off = {"deferred products" = "no weight's gradient in the last layers is a compiled matrix product"}, fsdp.pending = ["insert-all-gathers", "insert-reduce-scatters", "place-reshards", "insert-all-reduces", "insert-recomputes", "assign-streams"], fsdp.version = 3 : i64} {
  func.func @step(%arg0: index) {
    %c0 = arith.constant 0 : index
    %c1 = arith.constant 1 : index
    %0 = "fsdp.weight"() {bytes = 100 : i64, fqn = "a", keep = false, replicas = 2 : i64, reshard_to = 2 : i64} : () -> !fsdp.shard
    %1 = "fsdp.weight"() {bytes = 100 : i64, fqn = "b", keep = false, replicas = 2 : i64, reshard_to = 2 : i64} : () -> !fsdp.shard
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
module attributes {fsdp.costs = {all_reduce_latency = 2.500000e-01 : f64, elements = 10 : i64, gather_seconds_per_byte = 8.000000e-03 : f64, ranks = 4 : i64, reduce_seconds_per_byte = 8.000000e-03 : f64}, fsdp.off = {"deferred products" = "no weight's gradient in the last layers is a compiled matrix product"}, fsdp.pending = ["insert-reduce-scatters", "place-reshards", "insert-all-reduces", "insert-recomputes", "assign-streams"], fsdp.version = 3 : i64} {
  func.func @step(%arg0: index) {
    %c0 = arith.constant 0 : index
    %c1 = arith.constant 1 : index
    %0 = "fsdp.weight"() {bytes = 100 : i64, fqn = "a", keep = false, replicas = 2 : i64, reshard_to = 2 : i64} : () -> !fsdp.shard
    %1 = "fsdp.weight"() {bytes = 100 : i64, fqn = "b", keep = false, replicas = 2 : i64, reshard_to = 2 : i64} : () -> !fsdp.shard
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
module attributes {fsdp.costs = {all_reduce_latency = 2.500000e-01 : f64, elements = 10 : i64, gather_seconds_per_byte = 8.000000e-03 : f64, ranks = 4 : i64, reduce_seconds_per_byte = 8.000000e-03 : f64}, fsdp.off = {"deferred products" = "no weight's gradient in the last layers is a compiled matrix product"}, fsdp.pending = ["place-reshards", "insert-all-reduces", "insert-recomputes", "assign-streams"], fsdp.version = 3 : i64} {
  func.func @step(%arg0: index) {
    %c0 = arith.constant 0 : index
    %c1 = arith.constant 1 : index
    %0 = "fsdp.weight"() {bytes = 100 : i64, fqn = "a", keep = false, replicas = 2 : i64, reshard_to = 2 : i64} : () -> !fsdp.shard
    %1 = "fsdp.weight"() {bytes = 100 : i64, fqn = "b", keep = false, replicas = 2 : i64, reshard_to = 2 : i64} : () -> !fsdp.shard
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
module attributes {fsdp.costs = {all_reduce_latency = 2.500000e-01 : f64, elements = 10 : i64, gather_seconds_per_byte = 8.000000e-03 : f64, ranks = 4 : i64, reduce_seconds_per_byte = 8.000000e-03 : f64}, fsdp.forecast = {activations = 300 : i64, budget = 4611686018427387904 : i64, compute_seconds = "6.0*M", parts = {activations = 300 : i64, "communication buffers" = 150 : i64, "gathered weights" = 200 : i64, gradients = 0 : i64, "optimizer state" = 0 : i64, other = 0 : i64, shards = 0 : i64, "whole gradients" = 0 : i64}, peak = 650 : i64, seconds = "0.0 + 8.40003*M", wire = "0 + 3600*M"}, fsdp.off = {"deferred products" = "no weight's gradient in the last layers is a compiled matrix product"}, fsdp.pending = ["place-reshards", "insert-all-reduces", "insert-recomputes", "assign-streams"], fsdp.version = 3 : i64} {
  func.func @step(%arg0: index) {
    %c0 = arith.constant 0 : index
    %c1 = arith.constant 1 : index
    %0 = "fsdp.weight"() {bytes = 100 : i64, fqn = "a", keep = false, replicas = 2 : i64, reshard_to = 2 : i64} : () -> !fsdp.shard
    %1 = "fsdp.weight"() {bytes = 100 : i64, fqn = "b", keep = false, replicas = 2 : i64, reshard_to = 2 : i64} : () -> !fsdp.shard
    %2 = "fsdp.bucket"(%0) {decision = "gather again", label = "a", reason = "set by hand"} : (!fsdp.shard) -> !fsdp.shard
    %3 = "fsdp.bucket"(%1) {decision = "gather again", label = "b", reason = "set by hand"} : (!fsdp.shard) -> !fsdp.shard
    scf.for %arg1 = %c0 to %arg0 step %c1 {
      "fsdp.microbatch"(%arg1) : (index) -> ()
      %4 = "fsdp.all_gather"(%2) : (!fsdp.shard) -> !fsdp.gathering
      %5 = "fsdp.wait"(%4) : (!fsdp.gathering) -> !fsdp.whole
      "fsdp.forward"(%5) {layer = "a", live = "10*N", peak = "10*N", seconds = 1.000000e+00 : f64} : (!fsdp.whole) -> ()
      %6 = "fsdp.all_gather"(%3) {ahead = 1 : i64} : (!fsdp.shard) -> !fsdp.gathering
      %7 = "fsdp.wait"(%6) : (!fsdp.gathering) -> !fsdp.whole
      "fsdp.forward"(%7) {layer = "b", live = "20*N", peak = "20*N", seconds = 1.000000e+00 : f64} : (!fsdp.whole) -> ()
      "fsdp.loss"() {live = "20*N", peak = "20*N"} : () -> ()
      %8 = "fsdp.all_gather"(%3) {ahead = 1 : i64} : (!fsdp.shard) -> !fsdp.gathering
      %9 = "fsdp.wait"(%8) : (!fsdp.gathering) -> !fsdp.whole
      "fsdp.backward"(%9, %3) {layer = "b", live = "10*N", operandSegmentSizes = array<i32: 1, 1>, peak = "20*N + 100", seconds = 2.000000e+00 : f64} : (!fsdp.whole, !fsdp.shard) -> ()
      %10 = "fsdp.reduce_scatter"(%3) {behind = 1 : i64} : (!fsdp.shard) -> !fsdp.reducing
      "fsdp.wait"(%10) : (!fsdp.reducing) -> ()
      %11 = "fsdp.all_gather"(%2) {ahead = 2 : i64} : (!fsdp.shard) -> !fsdp.gathering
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
// After keep-weights: no change.
// -----
// After hoist-gathers: no change.
// -----
// After sink-reduce-scatters: no change.
// -----
// After place-reshards:
module attributes {fsdp.costs = {all_reduce_latency = 2.500000e-01 : f64, elements = 10 : i64, gather_seconds_per_byte = 8.000000e-03 : f64, ranks = 4 : i64, reduce_seconds_per_byte = 8.000000e-03 : f64}, fsdp.forecast = {activations = 300 : i64, budget = 4611686018427387904 : i64, compute_seconds = "6.0*M", parts = {activations = 300 : i64, "communication buffers" = 150 : i64, "gathered weights" = 200 : i64, gradients = 0 : i64, "optimizer state" = 0 : i64, other = 0 : i64, shards = 0 : i64, "whole gradients" = 0 : i64}, peak = 650 : i64, seconds = "0.0 + 8.40003*M", wire = "0 + 3600*M"}, fsdp.off = {"deferred products" = "no weight's gradient in the last layers is a compiled matrix product"}, fsdp.pending = ["insert-all-reduces", "insert-recomputes", "assign-streams"], fsdp.version = 3 : i64} {
  func.func @step(%arg0: index) {
    %c0 = arith.constant 0 : index
    %c1 = arith.constant 1 : index
    %0 = "fsdp.weight"() {bytes = 100 : i64, fqn = "a", keep = false, replicas = 2 : i64, reshard_to = 2 : i64} : () -> !fsdp.shard
    %1 = "fsdp.weight"() {bytes = 100 : i64, fqn = "b", keep = false, replicas = 2 : i64, reshard_to = 2 : i64} : () -> !fsdp.shard
    %2 = "fsdp.bucket"(%0) {decision = "gather again", label = "a", reason = "set by hand"} : (!fsdp.shard) -> !fsdp.shard
    %3 = "fsdp.bucket"(%1) {decision = "gather again", label = "b", reason = "set by hand"} : (!fsdp.shard) -> !fsdp.shard
    scf.for %arg1 = %c0 to %arg0 step %c1 {
      "fsdp.microbatch"(%arg1) : (index) -> ()
      %4 = "fsdp.all_gather"(%2) : (!fsdp.shard) -> !fsdp.gathering
      %5 = "fsdp.wait"(%4) : (!fsdp.gathering) -> !fsdp.whole
      "fsdp.forward"(%5) {layer = "a", live = "10*N", peak = "10*N", seconds = 1.000000e+00 : f64} : (!fsdp.whole) -> ()
      "fsdp.reshard"(%5) : (!fsdp.whole) -> ()
      %6 = "fsdp.all_gather"(%3) {ahead = 1 : i64} : (!fsdp.shard) -> !fsdp.gathering
      %7 = "fsdp.wait"(%6) : (!fsdp.gathering) -> !fsdp.whole
      "fsdp.forward"(%7) {layer = "b", live = "20*N", peak = "20*N", seconds = 1.000000e+00 : f64} : (!fsdp.whole) -> ()
      "fsdp.reshard"(%7) : (!fsdp.whole) -> ()
      "fsdp.loss"() {live = "20*N", peak = "20*N"} : () -> ()
      %8 = "fsdp.all_gather"(%3) {ahead = 1 : i64} : (!fsdp.shard) -> !fsdp.gathering
      %9 = "fsdp.wait"(%8) : (!fsdp.gathering) -> !fsdp.whole
      "fsdp.backward"(%9, %3) {layer = "b", live = "10*N", operandSegmentSizes = array<i32: 1, 1>, peak = "20*N + 100", seconds = 2.000000e+00 : f64} : (!fsdp.whole, !fsdp.shard) -> ()
      "fsdp.reshard"(%9) : (!fsdp.whole) -> ()
      %10 = "fsdp.reduce_scatter"(%3) {behind = 1 : i64} : (!fsdp.shard) -> !fsdp.reducing
      "fsdp.wait"(%10) : (!fsdp.reducing) -> ()
      %11 = "fsdp.all_gather"(%2) {ahead = 2 : i64} : (!fsdp.shard) -> !fsdp.gathering
      %12 = "fsdp.wait"(%11) : (!fsdp.gathering) -> !fsdp.whole
      "fsdp.backward"(%12, %2) {layer = "a", operandSegmentSizes = array<i32: 1, 1>, peak = "10*N + 100", seconds = 2.000000e+00 : f64} : (!fsdp.whole, !fsdp.shard) -> ()
      "fsdp.reshard"(%12) : (!fsdp.whole) -> ()
      %13 = "fsdp.reduce_scatter"(%2) : (!fsdp.shard) -> !fsdp.reducing
      "fsdp.wait"(%13) : (!fsdp.reducing) -> ()
    }
    "fsdp.update"(%0, %1) : (!fsdp.shard, !fsdp.shard) -> ()
    return
  }
}
// -----
// After prefetch:
module attributes {fsdp.costs = {all_reduce_latency = 2.500000e-01 : f64, elements = 10 : i64, gather_seconds_per_byte = 8.000000e-03 : f64, ranks = 4 : i64, reduce_seconds_per_byte = 8.000000e-03 : f64}, fsdp.forecast = {activations = 300 : i64, budget = 4611686018427387904 : i64, compute_seconds = "6.0*M", parts = {activations = 300 : i64, "communication buffers" = 150 : i64, "gathered weights" = 200 : i64, gradients = 0 : i64, "optimizer state" = 0 : i64, other = 0 : i64, shards = 0 : i64, "whole gradients" = 0 : i64}, peak = 650 : i64, seconds = "0.0 + 8.40003*M", wire = "0 + 3600*M"}, fsdp.off = {"deferred products" = "no weight's gradient in the last layers is a compiled matrix product"}, fsdp.pending = ["insert-all-reduces", "insert-recomputes", "assign-streams"], fsdp.version = 3 : i64} {
  func.func @step(%arg0: index) {
    %c0 = arith.constant 0 : index
    %c1 = arith.constant 1 : index
    %0 = "fsdp.weight"() {bytes = 100 : i64, fqn = "a", keep = false, replicas = 2 : i64, reshard_to = 2 : i64} : () -> !fsdp.shard
    %1 = "fsdp.weight"() {bytes = 100 : i64, fqn = "b", keep = false, replicas = 2 : i64, reshard_to = 2 : i64} : () -> !fsdp.shard
    %2 = "fsdp.bucket"(%0) {decision = "gather again", label = "a", reason = "set by hand"} : (!fsdp.shard) -> !fsdp.shard
    %3 = "fsdp.bucket"(%1) {decision = "gather again", label = "b", reason = "set by hand"} : (!fsdp.shard) -> !fsdp.shard
    scf.for %arg1 = %c0 to %arg0 step %c1 {
      "fsdp.microbatch"(%arg1) : (index) -> ()
      %4 = "fsdp.all_gather"(%2) : (!fsdp.shard) -> !fsdp.gathering
      %5 = "fsdp.all_gather"(%3) : (!fsdp.shard) -> !fsdp.gathering
      %6 = "fsdp.wait"(%4) : (!fsdp.gathering) -> !fsdp.whole
      "fsdp.forward"(%6) {layer = "a", live = "10*N", peak = "10*N", seconds = 1.000000e+00 : f64} : (!fsdp.whole) -> ()
      "fsdp.reshard"(%6) : (!fsdp.whole) -> ()
      %7 = "fsdp.wait"(%5) : (!fsdp.gathering) -> !fsdp.whole
      "fsdp.forward"(%7) {layer = "b", live = "20*N", peak = "20*N", seconds = 1.000000e+00 : f64} : (!fsdp.whole) -> ()
      "fsdp.reshard"(%7) : (!fsdp.whole) -> ()
      %8 = "fsdp.all_gather"(%3) : (!fsdp.shard) -> !fsdp.gathering
      %9 = "fsdp.all_gather"(%2) : (!fsdp.shard) -> !fsdp.gathering
      "fsdp.loss"() {live = "20*N", peak = "20*N"} : () -> ()
      %10 = "fsdp.wait"(%8) : (!fsdp.gathering) -> !fsdp.whole
      "fsdp.backward"(%10, %3) {layer = "b", live = "10*N", operandSegmentSizes = array<i32: 1, 1>, peak = "20*N + 100", seconds = 2.000000e+00 : f64} : (!fsdp.whole, !fsdp.shard) -> ()
      "fsdp.reshard"(%10) : (!fsdp.whole) -> ()
      %11 = "fsdp.reduce_scatter"(%3) {behind = 1 : i64} : (!fsdp.shard) -> !fsdp.reducing
      "fsdp.wait"(%11) : (!fsdp.reducing) -> ()
      %12 = "fsdp.wait"(%9) : (!fsdp.gathering) -> !fsdp.whole
      "fsdp.backward"(%12, %2) {layer = "a", operandSegmentSizes = array<i32: 1, 1>, peak = "10*N + 100", seconds = 2.000000e+00 : f64} : (!fsdp.whole, !fsdp.shard) -> ()
      "fsdp.reshard"(%12) : (!fsdp.whole) -> ()
      %13 = "fsdp.reduce_scatter"(%2) : (!fsdp.shard) -> !fsdp.reducing
      "fsdp.wait"(%13) : (!fsdp.reducing) -> ()
    }
    "fsdp.update"(%0, %1) : (!fsdp.shard, !fsdp.shard) -> ()
    return
  }
}
// -----
// After overlap-reductions:
module attributes {fsdp.costs = {all_reduce_latency = 2.500000e-01 : f64, elements = 10 : i64, gather_seconds_per_byte = 8.000000e-03 : f64, ranks = 4 : i64, reduce_seconds_per_byte = 8.000000e-03 : f64}, fsdp.forecast = {activations = 300 : i64, budget = 4611686018427387904 : i64, compute_seconds = "6.0*M", parts = {activations = 300 : i64, "communication buffers" = 150 : i64, "gathered weights" = 200 : i64, gradients = 0 : i64, "optimizer state" = 0 : i64, other = 0 : i64, shards = 0 : i64, "whole gradients" = 0 : i64}, peak = 650 : i64, seconds = "0.0 + 8.40003*M", wire = "0 + 3600*M"}, fsdp.off = {"deferred products" = "no weight's gradient in the last layers is a compiled matrix product"}, fsdp.pending = ["insert-all-reduces", "insert-recomputes", "assign-streams"], fsdp.version = 3 : i64} {
  func.func @step(%arg0: index) {
    %c0 = arith.constant 0 : index
    %c1 = arith.constant 1 : index
    %0 = "fsdp.weight"() {bytes = 100 : i64, fqn = "a", keep = false, replicas = 2 : i64, reshard_to = 2 : i64} : () -> !fsdp.shard
    %1 = "fsdp.weight"() {bytes = 100 : i64, fqn = "b", keep = false, replicas = 2 : i64, reshard_to = 2 : i64} : () -> !fsdp.shard
    %2 = "fsdp.bucket"(%0) {decision = "gather again", label = "a", reason = "set by hand"} : (!fsdp.shard) -> !fsdp.shard
    %3 = "fsdp.bucket"(%1) {decision = "gather again", label = "b", reason = "set by hand"} : (!fsdp.shard) -> !fsdp.shard
    scf.for %arg1 = %c0 to %arg0 step %c1 {
      "fsdp.microbatch"(%arg1) : (index) -> ()
      %4 = "fsdp.all_gather"(%2) : (!fsdp.shard) -> !fsdp.gathering
      %5 = "fsdp.all_gather"(%3) : (!fsdp.shard) -> !fsdp.gathering
      %6 = "fsdp.wait"(%4) : (!fsdp.gathering) -> !fsdp.whole
      "fsdp.forward"(%6) {layer = "a", live = "10*N", peak = "10*N", seconds = 1.000000e+00 : f64} : (!fsdp.whole) -> ()
      "fsdp.reshard"(%6) : (!fsdp.whole) -> ()
      %7 = "fsdp.wait"(%5) : (!fsdp.gathering) -> !fsdp.whole
      "fsdp.forward"(%7) {layer = "b", live = "20*N", peak = "20*N", seconds = 1.000000e+00 : f64} : (!fsdp.whole) -> ()
      "fsdp.reshard"(%7) : (!fsdp.whole) -> ()
      %8 = "fsdp.all_gather"(%3) : (!fsdp.shard) -> !fsdp.gathering
      %9 = "fsdp.all_gather"(%2) : (!fsdp.shard) -> !fsdp.gathering
      "fsdp.loss"() {live = "20*N", peak = "20*N"} : () -> ()
      %10 = "fsdp.wait"(%8) : (!fsdp.gathering) -> !fsdp.whole
      "fsdp.backward"(%10, %3) {layer = "b", live = "10*N", operandSegmentSizes = array<i32: 1, 1>, peak = "20*N + 100", seconds = 2.000000e+00 : f64} : (!fsdp.whole, !fsdp.shard) -> ()
      "fsdp.reshard"(%10) : (!fsdp.whole) -> ()
      %11 = "fsdp.reduce_scatter"(%3) : (!fsdp.shard) -> !fsdp.reducing
      %12 = "fsdp.wait"(%9) : (!fsdp.gathering) -> !fsdp.whole
      "fsdp.backward"(%12, %2) {layer = "a", operandSegmentSizes = array<i32: 1, 1>, peak = "10*N + 100", seconds = 2.000000e+00 : f64} : (!fsdp.whole, !fsdp.shard) -> ()
      "fsdp.reshard"(%12) : (!fsdp.whole) -> ()
      %13 = "fsdp.reduce_scatter"(%2) : (!fsdp.shard) -> !fsdp.reducing
      "fsdp.wait"(%11) : (!fsdp.reducing) -> ()
      "fsdp.wait"(%13) : (!fsdp.reducing) -> ()
    }
    "fsdp.update"(%0, %1) : (!fsdp.shard, !fsdp.shard) -> ()
    return
  }
}
// -----
// After insert-all-reduces:
module attributes {fsdp.costs = {all_reduce_latency = 2.500000e-01 : f64, elements = 10 : i64, gather_seconds_per_byte = 8.000000e-03 : f64, ranks = 4 : i64, reduce_seconds_per_byte = 8.000000e-03 : f64}, fsdp.forecast = {activations = 300 : i64, budget = 4611686018427387904 : i64, compute_seconds = "6.0*M", parts = {activations = 300 : i64, "communication buffers" = 150 : i64, "gathered weights" = 200 : i64, gradients = 0 : i64, "optimizer state" = 0 : i64, other = 0 : i64, shards = 0 : i64, "whole gradients" = 0 : i64}, peak = 650 : i64, seconds = "0.0 + 8.40003*M + 0.25", wire = "0 + 3600*M + 400 + 0*M"}, fsdp.off = {"deferred products" = "no weight's gradient in the last layers is a compiled matrix product"}, fsdp.pending = ["insert-recomputes", "assign-streams"], fsdp.version = 3 : i64} {
  func.func @step(%arg0: index) {
    %c0 = arith.constant 0 : index
    %c1 = arith.constant 1 : index
    %0 = "fsdp.weight"() {bytes = 100 : i64, fqn = "a", keep = false, replicas = 2 : i64, reshard_to = 2 : i64} : () -> !fsdp.shard
    %1 = "fsdp.weight"() {bytes = 100 : i64, fqn = "b", keep = false, replicas = 2 : i64, reshard_to = 2 : i64} : () -> !fsdp.shard
    %2 = "fsdp.bucket"(%0) {decision = "gather again", label = "a", reason = "set by hand"} : (!fsdp.shard) -> !fsdp.shard
    %3 = "fsdp.bucket"(%1) {decision = "gather again", label = "b", reason = "set by hand"} : (!fsdp.shard) -> !fsdp.shard
    scf.for %arg1 = %c0 to %arg0 step %c1 {
      "fsdp.microbatch"(%arg1) : (index) -> ()
      %4 = "fsdp.all_gather"(%2) : (!fsdp.shard) -> !fsdp.gathering
      %5 = "fsdp.all_gather"(%3) : (!fsdp.shard) -> !fsdp.gathering
      %6 = "fsdp.wait"(%4) : (!fsdp.gathering) -> !fsdp.whole
      "fsdp.forward"(%6) {layer = "a", live = "10*N", peak = "10*N", seconds = 1.000000e+00 : f64} : (!fsdp.whole) -> ()
      "fsdp.reshard"(%6) : (!fsdp.whole) -> ()
      %7 = "fsdp.wait"(%5) : (!fsdp.gathering) -> !fsdp.whole
      "fsdp.forward"(%7) {layer = "b", live = "20*N", peak = "20*N", seconds = 1.000000e+00 : f64} : (!fsdp.whole) -> ()
      "fsdp.reshard"(%7) : (!fsdp.whole) -> ()
      %8 = "fsdp.all_gather"(%3) : (!fsdp.shard) -> !fsdp.gathering
      %9 = "fsdp.all_gather"(%2) : (!fsdp.shard) -> !fsdp.gathering
      "fsdp.loss"() {live = "20*N", peak = "20*N"} : () -> ()
      %10 = "fsdp.wait"(%8) : (!fsdp.gathering) -> !fsdp.whole
      "fsdp.backward"(%10, %3) {layer = "b", live = "10*N", operandSegmentSizes = array<i32: 1, 1>, peak = "20*N + 100", seconds = 2.000000e+00 : f64} : (!fsdp.whole, !fsdp.shard) -> ()
      "fsdp.reshard"(%10) : (!fsdp.whole) -> ()
      %11 = "fsdp.reduce_scatter"(%3) : (!fsdp.shard) -> !fsdp.reducing
      %12 = "fsdp.wait"(%9) : (!fsdp.gathering) -> !fsdp.whole
      "fsdp.backward"(%12, %2) {layer = "a", operandSegmentSizes = array<i32: 1, 1>, peak = "10*N + 100", seconds = 2.000000e+00 : f64} : (!fsdp.whole, !fsdp.shard) -> ()
      "fsdp.reshard"(%12) : (!fsdp.whole) -> ()
      %13 = "fsdp.reduce_scatter"(%2) : (!fsdp.shard) -> !fsdp.reducing
      "fsdp.wait"(%11) : (!fsdp.reducing) -> ()
      %14 = "fsdp.all_reduce"(%3) : (!fsdp.shard) -> !fsdp.reducing
      "fsdp.wait"(%13) : (!fsdp.reducing) -> ()
      %15 = "fsdp.all_reduce"(%2) : (!fsdp.shard) -> !fsdp.reducing
      "fsdp.wait"(%14) : (!fsdp.reducing) -> ()
      "fsdp.wait"(%15) : (!fsdp.reducing) -> ()
    }
    "fsdp.update"(%0, %1) : (!fsdp.shard, !fsdp.shard) -> ()
    return
  }
}
// -----
// After apply-reshard-settings:
module attributes {fsdp.costs = {all_reduce_latency = 2.500000e-01 : f64, elements = 10 : i64, gather_seconds_per_byte = 8.000000e-03 : f64, ranks = 4 : i64, reduce_seconds_per_byte = 8.000000e-03 : f64}, fsdp.forecast = {activations = 300 : i64, budget = 4611686018427387904 : i64, compute_seconds = "6.0*M", parts = {activations = 300 : i64, "communication buffers" = 150 : i64, "gathered weights" = 200 : i64, gradients = 0 : i64, "optimizer state" = 0 : i64, other = 0 : i64, shards = 0 : i64, "whole gradients" = 0 : i64}, peak = 650 : i64, seconds = "0.0 + 8.40003*M + 0.25 + 0.0", wire = "0 + 3600*M + 400 + 0*M + 0 + -400*M"}, fsdp.off = {"deferred products" = "no weight's gradient in the last layers is a compiled matrix product"}, fsdp.pending = ["insert-recomputes", "assign-streams"], fsdp.version = 3 : i64} {
  func.func @step(%arg0: index) {
    %c0 = arith.constant 0 : index
    %c1 = arith.constant 1 : index
    %0 = "fsdp.weight"() {bytes = 100 : i64, fqn = "a", keep = false, replicas = 2 : i64, reshard_to = 2 : i64} : () -> !fsdp.shard
    %1 = "fsdp.weight"() {bytes = 100 : i64, fqn = "b", keep = false, replicas = 2 : i64, reshard_to = 2 : i64} : () -> !fsdp.shard
    %2 = "fsdp.bucket"(%0) {decision = "gather again", label = "a", reason = "set by hand"} : (!fsdp.shard) -> !fsdp.shard
    %3 = "fsdp.bucket"(%1) {decision = "gather again", label = "b", reason = "set by hand"} : (!fsdp.shard) -> !fsdp.shard
    scf.for %arg1 = %c0 to %arg0 step %c1 {
      "fsdp.microbatch"(%arg1) : (index) -> ()
      %4 = "fsdp.all_gather"(%2) : (!fsdp.shard) -> !fsdp.gathering
      %5 = "fsdp.all_gather"(%3) : (!fsdp.shard) -> !fsdp.gathering
      %6 = "fsdp.wait"(%4) : (!fsdp.gathering) -> !fsdp.whole
      "fsdp.forward"(%6) {layer = "a", live = "10*N", peak = "10*N", seconds = 1.000000e+00 : f64} : (!fsdp.whole) -> ()
      "fsdp.reshard"(%6) {ranks = 2 : i64} : (!fsdp.whole) -> ()
      %7 = "fsdp.wait"(%5) : (!fsdp.gathering) -> !fsdp.whole
      "fsdp.forward"(%7) {layer = "b", live = "20*N", peak = "20*N", seconds = 1.000000e+00 : f64} : (!fsdp.whole) -> ()
      "fsdp.reshard"(%7) {ranks = 2 : i64} : (!fsdp.whole) -> ()
      %8 = "fsdp.all_gather"(%3) {ranks = 2 : i64} : (!fsdp.shard) -> !fsdp.gathering
      %9 = "fsdp.all_gather"(%2) {ranks = 2 : i64} : (!fsdp.shard) -> !fsdp.gathering
      "fsdp.loss"() {live = "20*N", peak = "20*N"} : () -> ()
      %10 = "fsdp.wait"(%8) : (!fsdp.gathering) -> !fsdp.whole
      "fsdp.backward"(%10, %3) {layer = "b", live = "10*N", operandSegmentSizes = array<i32: 1, 1>, peak = "20*N + 100", seconds = 2.000000e+00 : f64} : (!fsdp.whole, !fsdp.shard) -> ()
      "fsdp.reshard"(%10) : (!fsdp.whole) -> ()
      %11 = "fsdp.reduce_scatter"(%3) : (!fsdp.shard) -> !fsdp.reducing
      %12 = "fsdp.wait"(%9) : (!fsdp.gathering) -> !fsdp.whole
      "fsdp.backward"(%12, %2) {layer = "a", operandSegmentSizes = array<i32: 1, 1>, peak = "10*N + 100", seconds = 2.000000e+00 : f64} : (!fsdp.whole, !fsdp.shard) -> ()
      "fsdp.reshard"(%12) : (!fsdp.whole) -> ()
      %13 = "fsdp.reduce_scatter"(%2) : (!fsdp.shard) -> !fsdp.reducing
      "fsdp.wait"(%11) : (!fsdp.reducing) -> ()
      %14 = "fsdp.all_reduce"(%3) : (!fsdp.shard) -> !fsdp.reducing
      "fsdp.wait"(%13) : (!fsdp.reducing) -> ()
      %15 = "fsdp.all_reduce"(%2) : (!fsdp.shard) -> !fsdp.reducing
      "fsdp.wait"(%14) : (!fsdp.reducing) -> ()
      "fsdp.wait"(%15) : (!fsdp.reducing) -> ()
    }
    "fsdp.update"(%0, %1) : (!fsdp.shard, !fsdp.shard) -> ()
    return
  }
}
// -----
// After insert-recomputes:
module attributes {fsdp.costs = {all_reduce_latency = 2.500000e-01 : f64, elements = 10 : i64, gather_seconds_per_byte = 8.000000e-03 : f64, ranks = 4 : i64, reduce_seconds_per_byte = 8.000000e-03 : f64}, fsdp.forecast = {activations = 300 : i64, budget = 4611686018427387904 : i64, compute_seconds = "6.0*M", parts = {activations = 300 : i64, "communication buffers" = 150 : i64, "gathered weights" = 200 : i64, gradients = 0 : i64, "optimizer state" = 0 : i64, other = 0 : i64, shards = 0 : i64, "whole gradients" = 0 : i64}, peak = 650 : i64, seconds = "0.0 + 8.40003*M + 0.25 + 0.0", wire = "0 + 3600*M + 400 + 0*M + 0 + -400*M"}, fsdp.off = {"deferred products" = "no weight's gradient in the last layers is a compiled matrix product"}, fsdp.pending = ["assign-streams"], fsdp.version = 3 : i64} {
  func.func @step(%arg0: index) {
    %c0 = arith.constant 0 : index
    %c1 = arith.constant 1 : index
    %0 = "fsdp.weight"() {bytes = 100 : i64, fqn = "a", keep = false, replicas = 2 : i64, reshard_to = 2 : i64} : () -> !fsdp.shard
    %1 = "fsdp.weight"() {bytes = 100 : i64, fqn = "b", keep = false, replicas = 2 : i64, reshard_to = 2 : i64} : () -> !fsdp.shard
    %2 = "fsdp.bucket"(%0) {decision = "gather again", label = "a", reason = "set by hand"} : (!fsdp.shard) -> !fsdp.shard
    %3 = "fsdp.bucket"(%1) {decision = "gather again", label = "b", reason = "set by hand"} : (!fsdp.shard) -> !fsdp.shard
    scf.for %arg1 = %c0 to %arg0 step %c1 {
      "fsdp.microbatch"(%arg1) : (index) -> ()
      %4 = "fsdp.all_gather"(%2) : (!fsdp.shard) -> !fsdp.gathering
      %5 = "fsdp.all_gather"(%3) : (!fsdp.shard) -> !fsdp.gathering
      %6 = "fsdp.wait"(%4) : (!fsdp.gathering) -> !fsdp.whole
      "fsdp.forward"(%6) {layer = "a", live = "10*N", peak = "10*N", seconds = 1.000000e+00 : f64} : (!fsdp.whole) -> ()
      "fsdp.reshard"(%6) {ranks = 2 : i64} : (!fsdp.whole) -> ()
      %7 = "fsdp.wait"(%5) : (!fsdp.gathering) -> !fsdp.whole
      "fsdp.forward"(%7) {layer = "b", live = "20*N", peak = "20*N", seconds = 1.000000e+00 : f64} : (!fsdp.whole) -> ()
      "fsdp.reshard"(%7) {ranks = 2 : i64} : (!fsdp.whole) -> ()
      %8 = "fsdp.all_gather"(%3) {ranks = 2 : i64} : (!fsdp.shard) -> !fsdp.gathering
      %9 = "fsdp.all_gather"(%2) {ranks = 2 : i64} : (!fsdp.shard) -> !fsdp.gathering
      "fsdp.loss"() {live = "20*N", peak = "20*N"} : () -> ()
      %10 = "fsdp.wait"(%8) : (!fsdp.gathering) -> !fsdp.whole
      "fsdp.backward"(%10, %3) {layer = "b", live = "10*N", operandSegmentSizes = array<i32: 1, 1>, peak = "20*N + 100", seconds = 2.000000e+00 : f64} : (!fsdp.whole, !fsdp.shard) -> ()
      "fsdp.reshard"(%10) : (!fsdp.whole) -> ()
      %11 = "fsdp.reduce_scatter"(%3) : (!fsdp.shard) -> !fsdp.reducing
      %12 = "fsdp.wait"(%9) : (!fsdp.gathering) -> !fsdp.whole
      "fsdp.backward"(%12, %2) {layer = "a", operandSegmentSizes = array<i32: 1, 1>, peak = "10*N + 100", seconds = 2.000000e+00 : f64} : (!fsdp.whole, !fsdp.shard) -> ()
      "fsdp.reshard"(%12) : (!fsdp.whole) -> ()
      %13 = "fsdp.reduce_scatter"(%2) : (!fsdp.shard) -> !fsdp.reducing
      "fsdp.wait"(%11) : (!fsdp.reducing) -> ()
      %14 = "fsdp.all_reduce"(%3) : (!fsdp.shard) -> !fsdp.reducing
      "fsdp.wait"(%13) : (!fsdp.reducing) -> ()
      %15 = "fsdp.all_reduce"(%2) : (!fsdp.shard) -> !fsdp.reducing
      "fsdp.wait"(%14) : (!fsdp.reducing) -> ()
      "fsdp.wait"(%15) : (!fsdp.reducing) -> ()
    }
    "fsdp.update"(%0, %1) : (!fsdp.shard, !fsdp.shard) -> ()
    return
  }
}
// -----
// After gather-early:
module attributes {fsdp.costs = {all_reduce_latency = 2.500000e-01 : f64, elements = 10 : i64, gather_seconds_per_byte = 8.000000e-03 : f64, ranks = 4 : i64, reduce_seconds_per_byte = 8.000000e-03 : f64}, fsdp.forecast = {activations = 300 : i64, budget = 4611686018427387904 : i64, compute_seconds = "6.0*M", parts = {activations = 300 : i64, "communication buffers" = 150 : i64, "gathered weights" = 200 : i64, gradients = 0 : i64, "optimizer state" = 0 : i64, other = 0 : i64, shards = 0 : i64, "whole gradients" = 0 : i64}, peak = 650 : i64, seconds = "0.0 + 8.40003*M + 0.25 + 0.0", wire = "0 + 3600*M + 400 + 0*M + 0 + -400*M"}, fsdp.off = {"deferred products" = "no weight's gradient in the last layers is a compiled matrix product", "early gathers" = "the optimizer's step has not been timed"}, fsdp.pending = ["assign-streams"], fsdp.version = 3 : i64} {
  func.func @step(%arg0: index) {
    %c0 = arith.constant 0 : index
    %c1 = arith.constant 1 : index
    %0 = "fsdp.weight"() {bytes = 100 : i64, fqn = "a", keep = false, replicas = 2 : i64, reshard_to = 2 : i64} : () -> !fsdp.shard
    %1 = "fsdp.weight"() {bytes = 100 : i64, fqn = "b", keep = false, replicas = 2 : i64, reshard_to = 2 : i64} : () -> !fsdp.shard
    %2 = "fsdp.bucket"(%0) {decision = "gather again", label = "a", reason = "set by hand"} : (!fsdp.shard) -> !fsdp.shard
    %3 = "fsdp.bucket"(%1) {decision = "gather again", label = "b", reason = "set by hand"} : (!fsdp.shard) -> !fsdp.shard
    scf.for %arg1 = %c0 to %arg0 step %c1 {
      "fsdp.microbatch"(%arg1) : (index) -> ()
      %4 = "fsdp.all_gather"(%2) : (!fsdp.shard) -> !fsdp.gathering
      %5 = "fsdp.all_gather"(%3) : (!fsdp.shard) -> !fsdp.gathering
      %6 = "fsdp.wait"(%4) : (!fsdp.gathering) -> !fsdp.whole
      "fsdp.forward"(%6) {layer = "a", live = "10*N", peak = "10*N", seconds = 1.000000e+00 : f64} : (!fsdp.whole) -> ()
      "fsdp.reshard"(%6) {ranks = 2 : i64} : (!fsdp.whole) -> ()
      %7 = "fsdp.wait"(%5) : (!fsdp.gathering) -> !fsdp.whole
      "fsdp.forward"(%7) {layer = "b", live = "20*N", peak = "20*N", seconds = 1.000000e+00 : f64} : (!fsdp.whole) -> ()
      "fsdp.reshard"(%7) {ranks = 2 : i64} : (!fsdp.whole) -> ()
      %8 = "fsdp.all_gather"(%3) {ranks = 2 : i64} : (!fsdp.shard) -> !fsdp.gathering
      %9 = "fsdp.all_gather"(%2) {ranks = 2 : i64} : (!fsdp.shard) -> !fsdp.gathering
      "fsdp.loss"() {live = "20*N", peak = "20*N"} : () -> ()
      %10 = "fsdp.wait"(%8) : (!fsdp.gathering) -> !fsdp.whole
      "fsdp.backward"(%10, %3) {layer = "b", live = "10*N", operandSegmentSizes = array<i32: 1, 1>, peak = "20*N + 100", seconds = 2.000000e+00 : f64} : (!fsdp.whole, !fsdp.shard) -> ()
      "fsdp.reshard"(%10) : (!fsdp.whole) -> ()
      %11 = "fsdp.reduce_scatter"(%3) : (!fsdp.shard) -> !fsdp.reducing
      %12 = "fsdp.wait"(%9) : (!fsdp.gathering) -> !fsdp.whole
      "fsdp.backward"(%12, %2) {layer = "a", operandSegmentSizes = array<i32: 1, 1>, peak = "10*N + 100", seconds = 2.000000e+00 : f64} : (!fsdp.whole, !fsdp.shard) -> ()
      "fsdp.reshard"(%12) : (!fsdp.whole) -> ()
      %13 = "fsdp.reduce_scatter"(%2) : (!fsdp.shard) -> !fsdp.reducing
      "fsdp.wait"(%11) : (!fsdp.reducing) -> ()
      %14 = "fsdp.all_reduce"(%3) : (!fsdp.shard) -> !fsdp.reducing
      "fsdp.wait"(%13) : (!fsdp.reducing) -> ()
      %15 = "fsdp.all_reduce"(%2) : (!fsdp.shard) -> !fsdp.reducing
      "fsdp.wait"(%14) : (!fsdp.reducing) -> ()
      "fsdp.wait"(%15) : (!fsdp.reducing) -> ()
    }
    "fsdp.update"(%0, %1) : (!fsdp.shard, !fsdp.shard) -> ()
    return
  }
}
// -----
// After assign-streams:
module attributes {fsdp.costs = {all_reduce_latency = 2.500000e-01 : f64, elements = 10 : i64, gather_seconds_per_byte = 8.000000e-03 : f64, ranks = 4 : i64, reduce_seconds_per_byte = 8.000000e-03 : f64}, fsdp.forecast = {activations = 300 : i64, budget = 4611686018427387904 : i64, compute_seconds = "6.0*M", parts = {activations = 300 : i64, "communication buffers" = 150 : i64, "gathered weights" = 200 : i64, gradients = 0 : i64, "optimizer state" = 0 : i64, other = 0 : i64, shards = 0 : i64, "whole gradients" = 0 : i64}, peak = 650 : i64, seconds = "0.0 + 8.40003*M + 0.25 + 0.0", wire = "0 + 3600*M + 400 + 0*M + 0 + -400*M"}, fsdp.off = {"deferred products" = "no weight's gradient in the last layers is a compiled matrix product", "early gathers" = "the optimizer's step has not been timed"}, fsdp.version = 3 : i64} {
  func.func @step(%arg0: index) {
    %c0 = arith.constant 0 : index
    %c1 = arith.constant 1 : index
    %0 = "fsdp.weight"() {bytes = 100 : i64, fqn = "a", keep = false, replicas = 2 : i64, reshard_to = 2 : i64} : () -> !fsdp.shard
    %1 = "fsdp.weight"() {bytes = 100 : i64, fqn = "b", keep = false, replicas = 2 : i64, reshard_to = 2 : i64} : () -> !fsdp.shard
    %2 = "fsdp.bucket"(%0) {decision = "gather again", label = "a", reason = "set by hand"} : (!fsdp.shard) -> !fsdp.shard
    %3 = "fsdp.bucket"(%1) {decision = "gather again", label = "b", reason = "set by hand"} : (!fsdp.shard) -> !fsdp.shard
    scf.for %arg1 = %c0 to %arg0 step %c1 {
      "fsdp.microbatch"(%arg1) : (index) -> ()
      %4 = "fsdp.all_gather"(%2) {stream = "gather"} : (!fsdp.shard) -> !fsdp.gathering
      %5 = "fsdp.all_gather"(%3) {stream = "gather"} : (!fsdp.shard) -> !fsdp.gathering
      %6 = "fsdp.wait"(%4) : (!fsdp.gathering) -> !fsdp.whole
      "fsdp.forward"(%6) {layer = "a", live = "10*N", peak = "10*N", seconds = 1.000000e+00 : f64} : (!fsdp.whole) -> ()
      "fsdp.reshard"(%6) {ranks = 2 : i64} : (!fsdp.whole) -> ()
      %7 = "fsdp.wait"(%5) : (!fsdp.gathering) -> !fsdp.whole
      "fsdp.forward"(%7) {layer = "b", live = "20*N", peak = "20*N", seconds = 1.000000e+00 : f64} : (!fsdp.whole) -> ()
      "fsdp.reshard"(%7) {ranks = 2 : i64} : (!fsdp.whole) -> ()
      %8 = "fsdp.all_gather"(%3) {ranks = 2 : i64, stream = "gather"} : (!fsdp.shard) -> !fsdp.gathering
      %9 = "fsdp.all_gather"(%2) {ranks = 2 : i64, stream = "gather"} : (!fsdp.shard) -> !fsdp.gathering
      "fsdp.loss"() {live = "20*N", peak = "20*N"} : () -> ()
      %10 = "fsdp.wait"(%8) : (!fsdp.gathering) -> !fsdp.whole
      "fsdp.backward"(%10, %3) {layer = "b", live = "10*N", operandSegmentSizes = array<i32: 1, 1>, peak = "20*N + 100", seconds = 2.000000e+00 : f64} : (!fsdp.whole, !fsdp.shard) -> ()
      "fsdp.reshard"(%10) : (!fsdp.whole) -> ()
      %11 = "fsdp.reduce_scatter"(%3) {stream = "reduce"} : (!fsdp.shard) -> !fsdp.reducing
      %12 = "fsdp.wait"(%9) : (!fsdp.gathering) -> !fsdp.whole
      "fsdp.backward"(%12, %2) {layer = "a", operandSegmentSizes = array<i32: 1, 1>, peak = "10*N + 100", seconds = 2.000000e+00 : f64} : (!fsdp.whole, !fsdp.shard) -> ()
      "fsdp.reshard"(%12) : (!fsdp.whole) -> ()
      %13 = "fsdp.reduce_scatter"(%2) {stream = "reduce"} : (!fsdp.shard) -> !fsdp.reducing
      "fsdp.wait"(%11) : (!fsdp.reducing) -> ()
      %14 = "fsdp.all_reduce"(%3) {stream = "all-reduce"} : (!fsdp.shard) -> !fsdp.reducing
      "fsdp.wait"(%13) : (!fsdp.reducing) -> ()
      %15 = "fsdp.all_reduce"(%2) {stream = "all-reduce"} : (!fsdp.shard) -> !fsdp.reducing
      "fsdp.wait"(%14) : (!fsdp.reducing) -> ()
      "fsdp.wait"(%15) : (!fsdp.reducing) -> ()
    }
    "fsdp.update"(%0, %1) : (!fsdp.shard, !fsdp.shard) -> ()
    return
  }
}
// -----
// After verify: no change.

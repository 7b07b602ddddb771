// After defer-products:
module attributes {fsdp.costs = {budget = 700 : i64, elements = 10 : i64, gather_seconds_per_byte = 8.000000e-03 : f64, microbatches = 4 : i64, reduce_seconds_per_byte = 8.000000e-03 : f64}, fsdp.off = {"deferred products" = "no weight's gradient in the last layers is a compiled matrix product"}, fsdp.pending = ["insert-all-gathers", "insert-reduce-scatters", "place-reshards", "insert-all-reduces", "insert-recomputes", "assign-streams"], fsdp.version = 3 : i64} {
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
module attributes {fsdp.costs = {budget = 700 : i64, elements = 10 : i64, gather_seconds_per_byte = 8.000000e-03 : f64, microbatches = 4 : i64, reduce_seconds_per_byte = 8.000000e-03 : f64}, fsdp.off = {"deferred products" = "no weight's gradient in the last layers is a compiled matrix product"}, fsdp.pending = ["insert-all-gathers", "insert-reduce-scatters", "place-reshards", "insert-all-reduces", "insert-recomputes", "assign-streams"], fsdp.version = 3 : i64} {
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
// After jam: no change.
// -----
// After peel:
module attributes {fsdp.costs = {budget = 700 : i64, elements = 10 : i64, gather_seconds_per_byte = 8.000000e-03 : f64, microbatches = 4 : i64, reduce_seconds_per_byte = 8.000000e-03 : f64}, fsdp.off = {"deferred products" = "no weight's gradient in the last layers is a compiled matrix product"}, fsdp.pending = ["insert-all-gathers", "insert-reduce-scatters", "place-reshards", "insert-all-reduces", "insert-recomputes", "assign-streams"], fsdp.version = 3 : i64} {
  func.func @step(%arg0: index) {
    %c0 = arith.constant 0 : index
    %c1 = arith.constant 1 : index
    %0 = "fsdp.weight"() {bytes = 100 : i64, fqn = "a"} : () -> !fsdp.shard
    %1 = "fsdp.weight"() {bytes = 100 : i64, fqn = "b"} : () -> !fsdp.shard
    %2 = "fsdp.bucket"(%0) {label = "a"} : (!fsdp.shard) -> !fsdp.shard
    %3 = "fsdp.bucket"(%1) {label = "b"} : (!fsdp.shard) -> !fsdp.shard
    %4 = arith.subi %arg0, %c1 : index
    "fsdp.microbatch"(%c0) : (index) -> ()
    "fsdp.forward"(%2) {layer = "a", live = "10*N", peak = "10*N", seconds = 1.000000e+00 : f64} : (!fsdp.shard) -> ()
    "fsdp.forward"(%3) {layer = "b", live = "20*N", peak = "20*N", seconds = 1.000000e+00 : f64} : (!fsdp.shard) -> ()
    "fsdp.loss"() {live = "20*N", peak = "20*N"} : () -> ()
    "fsdp.backward"(%3, %3) {layer = "b", live = "10*N", operandSegmentSizes = array<i32: 1, 1>, peak = "20*N + 100", seconds = 2.000000e+00 : f64} : (!fsdp.shard, !fsdp.shard) -> ()
    "fsdp.backward"(%2, %2) {layer = "a", operandSegmentSizes = array<i32: 1, 1>, peak = "10*N + 100", seconds = 2.000000e+00 : f64} : (!fsdp.shard, !fsdp.shard) -> ()
    scf.for %arg1 = %c1 to %4 step %c1 {
      "fsdp.microbatch"(%arg1) : (index) -> ()
      "fsdp.forward"(%2) {layer = "a", live = "10*N", peak = "10*N", seconds = 1.000000e+00 : f64} : (!fsdp.shard) -> ()
      "fsdp.forward"(%3) {layer = "b", live = "20*N", peak = "20*N", seconds = 1.000000e+00 : f64} : (!fsdp.shard) -> ()
      "fsdp.loss"() {live = "20*N", peak = "20*N"} : () -> ()
      "fsdp.backward"(%3, %3) {layer = "b", live = "10*N", operandSegmentSizes = array<i32: 1, 1>, peak = "20*N + 100", seconds = 2.000000e+00 : f64} : (!fsdp.shard, !fsdp.shard) -> ()
      "fsdp.backward"(%2, %2) {layer = "a", operandSegmentSizes = array<i32: 1, 1>, peak = "10*N + 100", seconds = 2.000000e+00 : f64} : (!fsdp.shard, !fsdp.shard) -> ()
    }
    "fsdp.microbatch"(%4) : (index) -> ()
    "fsdp.forward"(%2) {layer = "a", live = "10*N", peak = "10*N", seconds = 1.000000e+00 : f64} : (!fsdp.shard) -> ()
    "fsdp.forward"(%3) {layer = "b", live = "20*N", peak = "20*N", seconds = 1.000000e+00 : f64} : (!fsdp.shard) -> ()
    "fsdp.loss"() {live = "20*N", peak = "20*N"} : () -> ()
    "fsdp.backward"(%3, %3) {layer = "b", live = "10*N", operandSegmentSizes = array<i32: 1, 1>, peak = "20*N + 100", seconds = 2.000000e+00 : f64} : (!fsdp.shard, !fsdp.shard) -> ()
    "fsdp.backward"(%2, %2) {layer = "a", operandSegmentSizes = array<i32: 1, 1>, peak = "10*N + 100", seconds = 2.000000e+00 : f64} : (!fsdp.shard, !fsdp.shard) -> ()
    "fsdp.update"(%0, %1) : (!fsdp.shard, !fsdp.shard) -> ()
    return
  }
}
// -----
// After insert-all-gathers:
module attributes {fsdp.costs = {budget = 700 : i64, elements = 10 : i64, gather_seconds_per_byte = 8.000000e-03 : f64, microbatches = 4 : i64, reduce_seconds_per_byte = 8.000000e-03 : f64}, fsdp.off = {"deferred products" = "no weight's gradient in the last layers is a compiled matrix product"}, fsdp.pending = ["insert-reduce-scatters", "place-reshards", "insert-all-reduces", "insert-recomputes", "assign-streams"], fsdp.version = 3 : i64} {
  func.func @step(%arg0: index) {
    %c0 = arith.constant 0 : index
    %c1 = arith.constant 1 : index
    %0 = "fsdp.weight"() {bytes = 100 : i64, fqn = "a"} : () -> !fsdp.shard
    %1 = "fsdp.weight"() {bytes = 100 : i64, fqn = "b"} : () -> !fsdp.shard
    %2 = "fsdp.bucket"(%0) {label = "a"} : (!fsdp.shard) -> !fsdp.shard
    %3 = "fsdp.bucket"(%1) {label = "b"} : (!fsdp.shard) -> !fsdp.shard
    %4 = arith.subi %arg0, %c1 : index
    "fsdp.microbatch"(%c0) : (index) -> ()
    %5 = "fsdp.all_gather"(%2) : (!fsdp.shard) -> !fsdp.gathering
    %6 = "fsdp.wait"(%5) : (!fsdp.gathering) -> !fsdp.whole
    "fsdp.forward"(%6) {layer = "a", live = "10*N", peak = "10*N", seconds = 1.000000e+00 : f64} : (!fsdp.whole) -> ()
    %7 = "fsdp.all_gather"(%3) : (!fsdp.shard) -> !fsdp.gathering
    %8 = "fsdp.wait"(%7) : (!fsdp.gathering) -> !fsdp.whole
    "fsdp.forward"(%8) {layer = "b", live = "20*N", peak = "20*N", seconds = 1.000000e+00 : f64} : (!fsdp.whole) -> ()
    "fsdp.loss"() {live = "20*N", peak = "20*N"} : () -> ()
    %9 = "fsdp.all_gather"(%3) : (!fsdp.shard) -> !fsdp.gathering
    %10 = "fsdp.wait"(%9) : (!fsdp.gathering) -> !fsdp.whole
    "fsdp.backward"(%10, %3) {layer = "b", live = "10*N", operandSegmentSizes = array<i32: 1, 1>, peak = "20*N + 100", seconds = 2.000000e+00 : f64} : (!fsdp.whole, !fsdp.shard) -> ()
    %11 = "fsdp.all_gather"(%2) : (!fsdp.shard) -> !fsdp.gathering
    %12 = "fsdp.wait"(%11) : (!fsdp.gathering) -> !fsdp.whole
    "fsdp.backward"(%12, %2) {layer = "a", operandSegmentSizes = array<i32: 1, 1>, peak = "10*N + 100", seconds = 2.000000e+00 : f64} : (!fsdp.whole, !fsdp.shard) -> ()
    scf.for %arg1 = %c1 to %4 step %c1 {
      "fsdp.microbatch"(%arg1) : (index) -> ()
      %21 = "fsdp.all_gather"(%2) : (!fsdp.shard) -> !fsdp.gathering
      %22 = "fsdp.wait"(%21) : (!fsdp.gathering) -> !fsdp.whole
      "fsdp.forward"(%22) {layer = "a", live = "10*N", peak = "10*N", seconds = 1.000000e+00 : f64} : (!fsdp.whole) -> ()
      %23 = "fsdp.all_gather"(%3) : (!fsdp.shard) -> !fsdp.gathering
      %24 = "fsdp.wait"(%23) : (!fsdp.gathering) -> !fsdp.whole
      "fsdp.forward"(%24) {layer = "b", live = "20*N", peak = "20*N", seconds = 1.000000e+00 : f64} : (!fsdp.whole) -> ()
      "fsdp.loss"() {live = "20*N", peak = "20*N"} : () -> ()
      %25 = "fsdp.all_gather"(%3) : (!fsdp.shard) -> !fsdp.gathering
      %26 = "fsdp.wait"(%25) : (!fsdp.gathering) -> !fsdp.whole
      "fsdp.backward"(%26, %3) {layer = "b", live = "10*N", operandSegmentSizes = array<i32: 1, 1>, peak = "20*N + 100", seconds = 2.000000e+00 : f64} : (!fsdp.whole, !fsdp.shard) -> ()
      %27 = "fsdp.all_gather"(%2) : (!fsdp.shard) -> !fsdp.gathering
      %28 = "fsdp.wait"(%27) : (!fsdp.gathering) -> !fsdp.whole
      "fsdp.backward"(%28, %2) {layer = "a", operandSegmentSizes = array<i32: 1, 1>, peak = "10*N + 100", seconds = 2.000000e+00 : f64} : (!fsdp.whole, !fsdp.shard) -> ()
    }
    "fsdp.microbatch"(%4) : (index) -> ()
    %13 = "fsdp.all_gather"(%2) : (!fsdp.shard) -> !fsdp.gathering
    %14 = "fsdp.wait"(%13) : (!fsdp.gathering) -> !fsdp.whole
    "fsdp.forward"(%14) {layer = "a", live = "10*N", peak = "10*N", seconds = 1.000000e+00 : f64} : (!fsdp.whole) -> ()
    %15 = "fsdp.all_gather"(%3) : (!fsdp.shard) -> !fsdp.gathering
    %16 = "fsdp.wait"(%15) : (!fsdp.gathering) -> !fsdp.whole
    "fsdp.forward"(%16) {layer = "b", live = "20*N", peak = "20*N", seconds = 1.000000e+00 : f64} : (!fsdp.whole) -> ()
    "fsdp.loss"() {live = "20*N", peak = "20*N"} : () -> ()
    %17 = "fsdp.all_gather"(%3) : (!fsdp.shard) -> !fsdp.gathering
    %18 = "fsdp.wait"(%17) : (!fsdp.gathering) -> !fsdp.whole
    "fsdp.backward"(%18, %3) {layer = "b", live = "10*N", operandSegmentSizes = array<i32: 1, 1>, peak = "20*N + 100", seconds = 2.000000e+00 : f64} : (!fsdp.whole, !fsdp.shard) -> ()
    %19 = "fsdp.all_gather"(%2) : (!fsdp.shard) -> !fsdp.gathering
    %20 = "fsdp.wait"(%19) : (!fsdp.gathering) -> !fsdp.whole
    "fsdp.backward"(%20, %2) {layer = "a", operandSegmentSizes = array<i32: 1, 1>, peak = "10*N + 100", seconds = 2.000000e+00 : f64} : (!fsdp.whole, !fsdp.shard) -> ()
    "fsdp.update"(%0, %1) : (!fsdp.shard, !fsdp.shard) -> ()
    return
  }
}
// -----
// After insert-reduce-scatters:
module attributes {fsdp.costs = {budget = 700 : i64, elements = 10 : i64, gather_seconds_per_byte = 8.000000e-03 : f64, microbatches = 4 : i64, reduce_seconds_per_byte = 8.000000e-03 : f64}, fsdp.off = {"deferred products" = "no weight's gradient in the last layers is a compiled matrix product"}, fsdp.pending = ["place-reshards", "insert-all-reduces", "insert-recomputes", "assign-streams"], fsdp.version = 3 : i64} {
  func.func @step(%arg0: index) {
    %c0 = arith.constant 0 : index
    %c1 = arith.constant 1 : index
    %0 = "fsdp.weight"() {bytes = 100 : i64, fqn = "a"} : () -> !fsdp.shard
    %1 = "fsdp.weight"() {bytes = 100 : i64, fqn = "b"} : () -> !fsdp.shard
    %2 = "fsdp.bucket"(%0) {label = "a"} : (!fsdp.shard) -> !fsdp.shard
    %3 = "fsdp.bucket"(%1) {label = "b"} : (!fsdp.shard) -> !fsdp.shard
    %4 = arith.subi %arg0, %c1 : index
    "fsdp.microbatch"(%c0) : (index) -> ()
    %5 = "fsdp.all_gather"(%2) : (!fsdp.shard) -> !fsdp.gathering
    %6 = "fsdp.wait"(%5) : (!fsdp.gathering) -> !fsdp.whole
    "fsdp.forward"(%6) {layer = "a", live = "10*N", peak = "10*N", seconds = 1.000000e+00 : f64} : (!fsdp.whole) -> ()
    %7 = "fsdp.all_gather"(%3) : (!fsdp.shard) -> !fsdp.gathering
    %8 = "fsdp.wait"(%7) : (!fsdp.gathering) -> !fsdp.whole
    "fsdp.forward"(%8) {layer = "b", live = "20*N", peak = "20*N", seconds = 1.000000e+00 : f64} : (!fsdp.whole) -> ()
    "fsdp.loss"() {live = "20*N", peak = "20*N"} : () -> ()
    %9 = "fsdp.all_gather"(%3) : (!fsdp.shard) -> !fsdp.gathering
    %10 = "fsdp.wait"(%9) : (!fsdp.gathering) -> !fsdp.whole
    "fsdp.backward"(%10, %3) {layer = "b", live = "10*N", operandSegmentSizes = array<i32: 1, 1>, peak = "20*N + 100", seconds = 2.000000e+00 : f64} : (!fsdp.whole, !fsdp.shard) -> ()
    %11 = "fsdp.reduce_scatter"(%3) : (!fsdp.shard) -> !fsdp.reducing
    "fsdp.wait"(%11) : (!fsdp.reducing) -> ()
    %12 = "fsdp.all_gather"(%2) : (!fsdp.shard) -> !fsdp.gathering
    %13 = "fsdp.wait"(%12) : (!fsdp.gathering) -> !fsdp.whole
    "fsdp.backward"(%13, %2) {layer = "a", operandSegmentSizes = array<i32: 1, 1>, peak = "10*N + 100", seconds = 2.000000e+00 : f64} : (!fsdp.whole, !fsdp.shard) -> ()
    %14 = "fsdp.reduce_scatter"(%2) : (!fsdp.shard) -> !fsdp.reducing
    "fsdp.wait"(%14) : (!fsdp.reducing) -> ()
    scf.for %arg1 = %c1 to %4 step %c1 {
      "fsdp.microbatch"(%arg1) : (index) -> ()
      %25 = "fsdp.all_gather"(%2) : (!fsdp.shard) -> !fsdp.gathering
      %26 = "fsdp.wait"(%25) : (!fsdp.gathering) -> !fsdp.whole
      "fsdp.forward"(%26) {layer = "a", live = "10*N", peak = "10*N", seconds = 1.000000e+00 : f64} : (!fsdp.whole) -> ()
      %27 = "fsdp.all_gather"(%3) : (!fsdp.shard) -> !fsdp.gathering
      %28 = "fsdp.wait"(%27) : (!fsdp.gathering) -> !fsdp.whole
      "fsdp.forward"(%28) {layer = "b", live = "20*N", peak = "20*N", seconds = 1.000000e+00 : f64} : (!fsdp.whole) -> ()
      "fsdp.loss"() {live = "20*N", peak = "20*N"} : () -> ()
      %29 = "fsdp.all_gather"(%3) : (!fsdp.shard) -> !fsdp.gathering
      %30 = "fsdp.wait"(%29) : (!fsdp.gathering) -> !fsdp.whole
      "fsdp.backward"(%30, %3) {layer = "b", live = "10*N", operandSegmentSizes = array<i32: 1, 1>, peak = "20*N + 100", seconds = 2.000000e+00 : f64} : (!fsdp.whole, !fsdp.shard) -> ()
      %31 = "fsdp.reduce_scatter"(%3) : (!fsdp.shard) -> !fsdp.reducing
      "fsdp.wait"(%31) : (!fsdp.reducing) -> ()
      %32 = "fsdp.all_gather"(%2) : (!fsdp.shard) -> !fsdp.gathering
      %33 = "fsdp.wait"(%32) : (!fsdp.gathering) -> !fsdp.whole
      "fsdp.backward"(%33, %2) {layer = "a", operandSegmentSizes = array<i32: 1, 1>, peak = "10*N + 100", seconds = 2.000000e+00 : f64} : (!fsdp.whole, !fsdp.shard) -> ()
      %34 = "fsdp.reduce_scatter"(%2) : (!fsdp.shard) -> !fsdp.reducing
      "fsdp.wait"(%34) : (!fsdp.reducing) -> ()
    }
    "fsdp.microbatch"(%4) : (index) -> ()
    %15 = "fsdp.all_gather"(%2) : (!fsdp.shard) -> !fsdp.gathering
    %16 = "fsdp.wait"(%15) : (!fsdp.gathering) -> !fsdp.whole
    "fsdp.forward"(%16) {layer = "a", live = "10*N", peak = "10*N", seconds = 1.000000e+00 : f64} : (!fsdp.whole) -> ()
    %17 = "fsdp.all_gather"(%3) : (!fsdp.shard) -> !fsdp.gathering
    %18 = "fsdp.wait"(%17) : (!fsdp.gathering) -> !fsdp.whole
    "fsdp.forward"(%18) {layer = "b", live = "20*N", peak = "20*N", seconds = 1.000000e+00 : f64} : (!fsdp.whole) -> ()
    "fsdp.loss"() {live = "20*N", peak = "20*N"} : () -> ()
    %19 = "fsdp.all_gather"(%3) : (!fsdp.shard) -> !fsdp.gathering
    %20 = "fsdp.wait"(%19) : (!fsdp.gathering) -> !fsdp.whole
    "fsdp.backward"(%20, %3) {layer = "b", live = "10*N", operandSegmentSizes = array<i32: 1, 1>, peak = "20*N + 100", seconds = 2.000000e+00 : f64} : (!fsdp.whole, !fsdp.shard) -> ()
    %21 = "fsdp.reduce_scatter"(%3) : (!fsdp.shard) -> !fsdp.reducing
    "fsdp.wait"(%21) : (!fsdp.reducing) -> ()
    %22 = "fsdp.all_gather"(%2) : (!fsdp.shard) -> !fsdp.gathering
    %23 = "fsdp.wait"(%22) : (!fsdp.gathering) -> !fsdp.whole
    "fsdp.backward"(%23, %2) {layer = "a", operandSegmentSizes = array<i32: 1, 1>, peak = "10*N + 100", seconds = 2.000000e+00 : f64} : (!fsdp.whole, !fsdp.shard) -> ()
    %24 = "fsdp.reduce_scatter"(%2) : (!fsdp.shard) -> !fsdp.reducing
    "fsdp.wait"(%24) : (!fsdp.reducing) -> ()
    "fsdp.update"(%0, %1) : (!fsdp.shard, !fsdp.shard) -> ()
    return
  }
}
// -----
// After plan:
module attributes {fsdp.costs = {budget = 700 : i64, elements = 10 : i64, gather_seconds_per_byte = 8.000000e-03 : f64, microbatches = 4 : i64, reduce_seconds_per_byte = 8.000000e-03 : f64}, fsdp.forecast = {activations = 300 : i64, budget = 700 : i64, compute_seconds = "6.0*M", parts = {activations = 200 : i64, "communication buffers" = 0 : i64, "gathered weights" = 200 : i64, gradients = 100 : i64, "optimizer state" = 0 : i64, other = 0 : i64, shards = 0 : i64, "whole gradients" = 150 : i64}, peak = 650 : i64, seconds = "1.6000200000000007 + 6.0*M", wire = "200 + 300*M"}, fsdp.off = {"deferred products" = "no weight's gradient in the last layers is a compiled matrix product"}, fsdp.pending = ["place-reshards", "insert-all-reduces", "insert-recomputes", "assign-streams"], fsdp.version = 3 : i64} {
  func.func @step(%arg0: index) {
    %c0 = arith.constant 0 : index
    %c1 = arith.constant 1 : index
    %0 = "fsdp.weight"() {bytes = 100 : i64, fqn = "a"} : () -> !fsdp.shard
    %1 = "fsdp.weight"() {bytes = 100 : i64, fqn = "b"} : () -> !fsdp.shard
    %2 = "fsdp.bucket"(%0) {decision = "gather again, reduce each microbatch", label = "a", reason = "needs 100 B more, with 50 B spare"} : (!fsdp.shard) -> !fsdp.shard
    %3 = "fsdp.bucket"(%1) {decision = "keep for backward, keep across microbatches, reduce each microbatch", label = "b", reason = "saves 1.6e+03 ms of link time; needs 100 B more, with 50 B spare"} : (!fsdp.shard) -> !fsdp.shard
    %4 = arith.subi %arg0, %c1 : index
    "fsdp.microbatch"(%c0) : (index) -> ()
    %5 = "fsdp.all_gather"(%2) : (!fsdp.shard) -> !fsdp.gathering
    %6 = "fsdp.wait"(%5) : (!fsdp.gathering) -> !fsdp.whole
    "fsdp.forward"(%6) {layer = "a", live = "10*N", peak = "10*N", seconds = 1.000000e+00 : f64} : (!fsdp.whole) -> ()
    %7 = "fsdp.all_gather"(%3) {ahead = 1 : i64} : (!fsdp.shard) -> !fsdp.gathering
    %8 = "fsdp.wait"(%7) : (!fsdp.gathering) -> !fsdp.whole
    "fsdp.forward"(%8) {layer = "b", live = "20*N", peak = "20*N", seconds = 1.000000e+00 : f64} : (!fsdp.whole) -> ()
    "fsdp.loss"() {live = "20*N", peak = "20*N"} : () -> ()
    %9 = "fsdp.all_gather"(%3) {keep = true} : (!fsdp.shard) -> !fsdp.gathering
    %10 = "fsdp.wait"(%9) : (!fsdp.gathering) -> !fsdp.whole
    "fsdp.backward"(%10, %3) {layer = "b", live = "10*N", operandSegmentSizes = array<i32: 1, 1>, peak = "20*N + 100", seconds = 2.000000e+00 : f64} : (!fsdp.whole, !fsdp.shard) -> ()
    %11 = "fsdp.reduce_scatter"(%3) {behind = 1 : i64} : (!fsdp.shard) -> !fsdp.reducing
    "fsdp.wait"(%11) : (!fsdp.reducing) -> ()
    %12 = "fsdp.all_gather"(%2) {ahead = 3 : i64} : (!fsdp.shard) -> !fsdp.gathering
    %13 = "fsdp.wait"(%12) : (!fsdp.gathering) -> !fsdp.whole
    "fsdp.backward"(%13, %2) {layer = "a", operandSegmentSizes = array<i32: 1, 1>, peak = "10*N + 100", seconds = 2.000000e+00 : f64} : (!fsdp.whole, !fsdp.shard) -> ()
    %14 = "fsdp.reduce_scatter"(%2) {behind = 2 : i64} : (!fsdp.shard) -> !fsdp.reducing
    "fsdp.wait"(%14) : (!fsdp.reducing) -> ()
    scf.for %arg1 = %c1 to %4 step %c1 {
      "fsdp.microbatch"(%arg1) : (index) -> ()
      %25 = "fsdp.all_gather"(%2) {keep = true} : (!fsdp.shard) -> !fsdp.gathering
      %26 = "fsdp.wait"(%25) : (!fsdp.gathering) -> !fsdp.whole
      "fsdp.forward"(%26) {layer = "a", live = "10*N", peak = "10*N", seconds = 1.000000e+00 : f64} : (!fsdp.whole) -> ()
      %27 = "fsdp.all_gather"(%3) {keep = true} : (!fsdp.shard) -> !fsdp.gathering
      %28 = "fsdp.wait"(%27) : (!fsdp.gathering) -> !fsdp.whole
      "fsdp.forward"(%28) {layer = "b", live = "20*N", peak = "20*N", seconds = 1.000000e+00 : f64} : (!fsdp.whole) -> ()
      "fsdp.loss"() {live = "20*N", peak = "20*N"} : () -> ()
      %29 = "fsdp.all_gather"(%3) {keep = true} : (!fsdp.shard) -> !fsdp.gathering
      %30 = "fsdp.wait"(%29) : (!fsdp.gathering) -> !fsdp.whole
      "fsdp.backward"(%30, %3) {layer = "b", live = "10*N", operandSegmentSizes = array<i32: 1, 1>, peak = "20*N + 100", seconds = 2.000000e+00 : f64} : (!fsdp.whole, !fsdp.shard) -> ()
      %31 = "fsdp.reduce_scatter"(%3) {behind = 1 : i64} : (!fsdp.shard) -> !fsdp.reducing
      "fsdp.wait"(%31) : (!fsdp.reducing) -> ()
      %32 = "fsdp.all_gather"(%2) {ahead = 3 : i64} : (!fsdp.shard) -> !fsdp.gathering
      %33 = "fsdp.wait"(%32) : (!fsdp.gathering) -> !fsdp.whole
      "fsdp.backward"(%33, %2) {layer = "a", operandSegmentSizes = array<i32: 1, 1>, peak = "10*N + 100", seconds = 2.000000e+00 : f64} : (!fsdp.whole, !fsdp.shard) -> ()
      %34 = "fsdp.reduce_scatter"(%2) {behind = 2 : i64} : (!fsdp.shard) -> !fsdp.reducing
      "fsdp.wait"(%34) : (!fsdp.reducing) -> ()
    }
    "fsdp.microbatch"(%4) : (index) -> ()
    %15 = "fsdp.all_gather"(%2) {keep = true} : (!fsdp.shard) -> !fsdp.gathering
    %16 = "fsdp.wait"(%15) : (!fsdp.gathering) -> !fsdp.whole
    "fsdp.forward"(%16) {layer = "a", live = "10*N", peak = "10*N", seconds = 1.000000e+00 : f64} : (!fsdp.whole) -> ()
    %17 = "fsdp.all_gather"(%3) {keep = true} : (!fsdp.shard) -> !fsdp.gathering
    %18 = "fsdp.wait"(%17) : (!fsdp.gathering) -> !fsdp.whole
    "fsdp.forward"(%18) {layer = "b", live = "20*N", peak = "20*N", seconds = 1.000000e+00 : f64} : (!fsdp.whole) -> ()
    "fsdp.loss"() {live = "20*N", peak = "20*N"} : () -> ()
    %19 = "fsdp.all_gather"(%3) {keep = true} : (!fsdp.shard) -> !fsdp.gathering
    %20 = "fsdp.wait"(%19) : (!fsdp.gathering) -> !fsdp.whole
    "fsdp.backward"(%20, %3) {layer = "b", live = "10*N", operandSegmentSizes = array<i32: 1, 1>, peak = "20*N + 100", seconds = 2.000000e+00 : f64} : (!fsdp.whole, !fsdp.shard) -> ()
    %21 = "fsdp.reduce_scatter"(%3) {behind = 1 : i64} : (!fsdp.shard) -> !fsdp.reducing
    "fsdp.wait"(%21) : (!fsdp.reducing) -> ()
    %22 = "fsdp.all_gather"(%2) {ahead = 3 : i64} : (!fsdp.shard) -> !fsdp.gathering
    %23 = "fsdp.wait"(%22) : (!fsdp.gathering) -> !fsdp.whole
    "fsdp.backward"(%23, %2) {layer = "a", operandSegmentSizes = array<i32: 1, 1>, peak = "10*N + 100", seconds = 2.000000e+00 : f64} : (!fsdp.whole, !fsdp.shard) -> ()
    %24 = "fsdp.reduce_scatter"(%2) : (!fsdp.shard) -> !fsdp.reducing
    "fsdp.wait"(%24) : (!fsdp.reducing) -> ()
    "fsdp.update"(%0, %1) : (!fsdp.shard, !fsdp.shard) -> ()
    return
  }
}
// -----
// After keep-weights:
module attributes {fsdp.costs = {budget = 700 : i64, elements = 10 : i64, gather_seconds_per_byte = 8.000000e-03 : f64, microbatches = 4 : i64, reduce_seconds_per_byte = 8.000000e-03 : f64}, fsdp.forecast = {activations = 300 : i64, budget = 700 : i64, compute_seconds = "6.0*M", parts = {activations = 200 : i64, "communication buffers" = 0 : i64, "gathered weights" = 200 : i64, gradients = 100 : i64, "optimizer state" = 0 : i64, other = 0 : i64, shards = 0 : i64, "whole gradients" = 150 : i64}, peak = 650 : i64, seconds = "1.6000200000000007 + 6.0*M", wire = "200 + 300*M"}, fsdp.off = {"deferred products" = "no weight's gradient in the last layers is a compiled matrix product"}, fsdp.pending = ["place-reshards", "insert-all-reduces", "insert-recomputes", "assign-streams"], fsdp.version = 3 : i64} {
  func.func @step(%arg0: index) {
    %c0 = arith.constant 0 : index
    %c1 = arith.constant 1 : index
    %0 = "fsdp.weight"() {bytes = 100 : i64, fqn = "a"} : () -> !fsdp.shard
    %1 = "fsdp.weight"() {bytes = 100 : i64, fqn = "b"} : () -> !fsdp.shard
    %2 = "fsdp.bucket"(%0) {decision = "gather again, reduce each microbatch", label = "a", reason = "needs 100 B more, with 50 B spare"} : (!fsdp.shard) -> !fsdp.shard
    %3 = "fsdp.bucket"(%1) {decision = "keep for backward, keep across microbatches, reduce each microbatch", label = "b", reason = "saves 1.6e+03 ms of link time; needs 100 B more, with 50 B spare"} : (!fsdp.shard) -> !fsdp.shard
    %4 = arith.subi %arg0, %c1 : index
    "fsdp.microbatch"(%c0) : (index) -> ()
    %5 = "fsdp.all_gather"(%2) : (!fsdp.shard) -> !fsdp.gathering
    %6 = "fsdp.wait"(%5) : (!fsdp.gathering) -> !fsdp.whole
    "fsdp.forward"(%6) {layer = "a", live = "10*N", peak = "10*N", seconds = 1.000000e+00 : f64} : (!fsdp.whole) -> ()
    %7 = "fsdp.all_gather"(%3) {ahead = 1 : i64} : (!fsdp.shard) -> !fsdp.gathering
    %8 = "fsdp.wait"(%7) : (!fsdp.gathering) -> !fsdp.whole
    "fsdp.forward"(%8) {layer = "b", live = "20*N", peak = "20*N", seconds = 1.000000e+00 : f64} : (!fsdp.whole) -> ()
    "fsdp.loss"() {live = "20*N", peak = "20*N"} : () -> ()
    "fsdp.backward"(%8, %3) {layer = "b", live = "10*N", operandSegmentSizes = array<i32: 1, 1>, peak = "20*N + 100", seconds = 2.000000e+00 : f64} : (!fsdp.whole, !fsdp.shard) -> ()
    %9 = "fsdp.reduce_scatter"(%3) {behind = 1 : i64} : (!fsdp.shard) -> !fsdp.reducing
    "fsdp.wait"(%9) : (!fsdp.reducing) -> ()
    %10 = "fsdp.all_gather"(%2) {ahead = 3 : i64} : (!fsdp.shard) -> !fsdp.gathering
    %11 = "fsdp.wait"(%10) : (!fsdp.gathering) -> !fsdp.whole
    "fsdp.backward"(%11, %2) {layer = "a", operandSegmentSizes = array<i32: 1, 1>, peak = "10*N + 100", seconds = 2.000000e+00 : f64} : (!fsdp.whole, !fsdp.shard) -> ()
    %12 = "fsdp.reduce_scatter"(%2) {behind = 2 : i64} : (!fsdp.shard) -> !fsdp.reducing
    "fsdp.wait"(%12) : (!fsdp.reducing) -> ()
    scf.for %arg1 = %c1 to %4 step %c1 {
      "fsdp.microbatch"(%arg1) : (index) -> ()
      %21 = "fsdp.all_gather"(%2) {keep = true} : (!fsdp.shard) -> !fsdp.gathering
      %22 = "fsdp.wait"(%21) : (!fsdp.gathering) -> !fsdp.whole
      "fsdp.forward"(%22) {layer = "a", live = "10*N", peak = "10*N", seconds = 1.000000e+00 : f64} : (!fsdp.whole) -> ()
      %23 = "fsdp.all_gather"(%3) {keep = true} : (!fsdp.shard) -> !fsdp.gathering
      %24 = "fsdp.wait"(%23) : (!fsdp.gathering) -> !fsdp.whole
      "fsdp.forward"(%24) {layer = "b", live = "20*N", peak = "20*N", seconds = 1.000000e+00 : f64} : (!fsdp.whole) -> ()
      "fsdp.loss"() {live = "20*N", peak = "20*N"} : () -> ()
      "fsdp.backward"(%24, %3) {layer = "b", live = "10*N", operandSegmentSizes = array<i32: 1, 1>, peak = "20*N + 100", seconds = 2.000000e+00 : f64} : (!fsdp.whole, !fsdp.shard) -> ()
      %25 = "fsdp.reduce_scatter"(%3) {behind = 1 : i64} : (!fsdp.shard) -> !fsdp.reducing
      "fsdp.wait"(%25) : (!fsdp.reducing) -> ()
      %26 = "fsdp.all_gather"(%2) {ahead = 3 : i64} : (!fsdp.shard) -> !fsdp.gathering
      %27 = "fsdp.wait"(%26) : (!fsdp.gathering) -> !fsdp.whole
      "fsdp.backward"(%27, %2) {layer = "a", operandSegmentSizes = array<i32: 1, 1>, peak = "10*N + 100", seconds = 2.000000e+00 : f64} : (!fsdp.whole, !fsdp.shard) -> ()
      %28 = "fsdp.reduce_scatter"(%2) {behind = 2 : i64} : (!fsdp.shard) -> !fsdp.reducing
      "fsdp.wait"(%28) : (!fsdp.reducing) -> ()
    }
    "fsdp.microbatch"(%4) : (index) -> ()
    %13 = "fsdp.all_gather"(%2) {keep = true} : (!fsdp.shard) -> !fsdp.gathering
    %14 = "fsdp.wait"(%13) : (!fsdp.gathering) -> !fsdp.whole
    "fsdp.forward"(%14) {layer = "a", live = "10*N", peak = "10*N", seconds = 1.000000e+00 : f64} : (!fsdp.whole) -> ()
    %15 = "fsdp.all_gather"(%3) {keep = true} : (!fsdp.shard) -> !fsdp.gathering
    %16 = "fsdp.wait"(%15) : (!fsdp.gathering) -> !fsdp.whole
    "fsdp.forward"(%16) {layer = "b", live = "20*N", peak = "20*N", seconds = 1.000000e+00 : f64} : (!fsdp.whole) -> ()
    "fsdp.loss"() {live = "20*N", peak = "20*N"} : () -> ()
    "fsdp.backward"(%16, %3) {layer = "b", live = "10*N", operandSegmentSizes = array<i32: 1, 1>, peak = "20*N + 100", seconds = 2.000000e+00 : f64} : (!fsdp.whole, !fsdp.shard) -> ()
    %17 = "fsdp.reduce_scatter"(%3) {behind = 1 : i64} : (!fsdp.shard) -> !fsdp.reducing
    "fsdp.wait"(%17) : (!fsdp.reducing) -> ()
    %18 = "fsdp.all_gather"(%2) {ahead = 3 : i64} : (!fsdp.shard) -> !fsdp.gathering
    %19 = "fsdp.wait"(%18) : (!fsdp.gathering) -> !fsdp.whole
    "fsdp.backward"(%19, %2) {layer = "a", operandSegmentSizes = array<i32: 1, 1>, peak = "10*N + 100", seconds = 2.000000e+00 : f64} : (!fsdp.whole, !fsdp.shard) -> ()
    %20 = "fsdp.reduce_scatter"(%2) : (!fsdp.shard) -> !fsdp.reducing
    "fsdp.wait"(%20) : (!fsdp.reducing) -> ()
    "fsdp.update"(%0, %1) : (!fsdp.shard, !fsdp.shard) -> ()
    return
  }
}
// -----
// After hoist-gathers:
module attributes {fsdp.costs = {budget = 700 : i64, elements = 10 : i64, gather_seconds_per_byte = 8.000000e-03 : f64, microbatches = 4 : i64, reduce_seconds_per_byte = 8.000000e-03 : f64}, fsdp.forecast = {activations = 300 : i64, budget = 700 : i64, compute_seconds = "6.0*M", parts = {activations = 200 : i64, "communication buffers" = 0 : i64, "gathered weights" = 200 : i64, gradients = 100 : i64, "optimizer state" = 0 : i64, other = 0 : i64, shards = 0 : i64, "whole gradients" = 150 : i64}, peak = 650 : i64, seconds = "1.6000200000000007 + 6.0*M", wire = "200 + 300*M"}, fsdp.off = {"deferred products" = "no weight's gradient in the last layers is a compiled matrix product"}, fsdp.pending = ["place-reshards", "insert-all-reduces", "insert-recomputes", "assign-streams"], fsdp.version = 3 : i64} {
  func.func @step(%arg0: index) {
    %c0 = arith.constant 0 : index
    %c1 = arith.constant 1 : index
    %0 = "fsdp.weight"() {bytes = 100 : i64, fqn = "a"} : () -> !fsdp.shard
    %1 = "fsdp.weight"() {bytes = 100 : i64, fqn = "b"} : () -> !fsdp.shard
    %2 = "fsdp.bucket"(%0) {decision = "gather again, reduce each microbatch", label = "a", reason = "needs 100 B more, with 50 B spare"} : (!fsdp.shard) -> !fsdp.shard
    %3 = "fsdp.bucket"(%1) {decision = "keep for backward, keep across microbatches, reduce each microbatch", label = "b", reason = "saves 1.6e+03 ms of link time; needs 100 B more, with 50 B spare"} : (!fsdp.shard) -> !fsdp.shard
    %4 = arith.subi %arg0, %c1 : index
    "fsdp.microbatch"(%c0) : (index) -> ()
    %5 = "fsdp.all_gather"(%2) : (!fsdp.shard) -> !fsdp.gathering
    %6 = "fsdp.wait"(%5) : (!fsdp.gathering) -> !fsdp.whole
    "fsdp.forward"(%6) {layer = "a", live = "10*N", peak = "10*N", seconds = 1.000000e+00 : f64} : (!fsdp.whole) -> ()
    %7 = "fsdp.all_gather"(%3) {ahead = 1 : i64} : (!fsdp.shard) -> !fsdp.gathering
    %8 = "fsdp.wait"(%7) : (!fsdp.gathering) -> !fsdp.whole
    "fsdp.forward"(%8) {layer = "b", live = "20*N", peak = "20*N", seconds = 1.000000e+00 : f64} : (!fsdp.whole) -> ()
    "fsdp.loss"() {live = "20*N", peak = "20*N"} : () -> ()
    "fsdp.backward"(%8, %3) {layer = "b", live = "10*N", operandSegmentSizes = array<i32: 1, 1>, peak = "20*N + 100", seconds = 2.000000e+00 : f64} : (!fsdp.whole, !fsdp.shard) -> ()
    %9 = "fsdp.reduce_scatter"(%3) {behind = 1 : i64} : (!fsdp.shard) -> !fsdp.reducing
    "fsdp.wait"(%9) : (!fsdp.reducing) -> ()
    %10 = "fsdp.all_gather"(%2) {ahead = 3 : i64} : (!fsdp.shard) -> !fsdp.gathering
    %11 = "fsdp.wait"(%10) : (!fsdp.gathering) -> !fsdp.whole
    "fsdp.backward"(%11, %2) {layer = "a", operandSegmentSizes = array<i32: 1, 1>, peak = "10*N + 100", seconds = 2.000000e+00 : f64} : (!fsdp.whole, !fsdp.shard) -> ()
    %12 = "fsdp.reduce_scatter"(%2) {behind = 2 : i64} : (!fsdp.shard) -> !fsdp.reducing
    "fsdp.wait"(%12) : (!fsdp.reducing) -> ()
    %13 = scf.for %arg1 = %c1 to %4 step %c1 iter_args(%arg2 = %11) -> (!fsdp.whole) {
      "fsdp.microbatch"(%arg1) : (index) -> ()
      "fsdp.forward"(%arg2) {layer = "a", live = "10*N", peak = "10*N", seconds = 1.000000e+00 : f64} : (!fsdp.whole) -> ()
      "fsdp.forward"(%8) {layer = "b", live = "20*N", peak = "20*N", seconds = 1.000000e+00 : f64} : (!fsdp.whole) -> ()
      "fsdp.loss"() {live = "20*N", peak = "20*N"} : () -> ()
      "fsdp.backward"(%8, %3) {layer = "b", live = "10*N", operandSegmentSizes = array<i32: 1, 1>, peak = "20*N + 100", seconds = 2.000000e+00 : f64} : (!fsdp.whole, !fsdp.shard) -> ()
      %18 = "fsdp.reduce_scatter"(%3) {behind = 1 : i64} : (!fsdp.shard) -> !fsdp.reducing
      "fsdp.wait"(%18) : (!fsdp.reducing) -> ()
      %19 = "fsdp.all_gather"(%2) {ahead = 3 : i64} : (!fsdp.shard) -> !fsdp.gathering
      %20 = "fsdp.wait"(%19) : (!fsdp.gathering) -> !fsdp.whole
      "fsdp.backward"(%20, %2) {layer = "a", operandSegmentSizes = array<i32: 1, 1>, peak = "10*N + 100", seconds = 2.000000e+00 : f64} : (!fsdp.whole, !fsdp.shard) -> ()
      %21 = "fsdp.reduce_scatter"(%2) {behind = 2 : i64} : (!fsdp.shard) -> !fsdp.reducing
      "fsdp.wait"(%21) : (!fsdp.reducing) -> ()
      scf.yield %20 : !fsdp.whole
    }
    "fsdp.microbatch"(%4) : (index) -> ()
    "fsdp.forward"(%13) {layer = "a", live = "10*N", peak = "10*N", seconds = 1.000000e+00 : f64} : (!fsdp.whole) -> ()
    "fsdp.forward"(%8) {layer = "b", live = "20*N", peak = "20*N", seconds = 1.000000e+00 : f64} : (!fsdp.whole) -> ()
    "fsdp.loss"() {live = "20*N", peak = "20*N"} : () -> ()
    "fsdp.backward"(%8, %3) {layer = "b", live = "10*N", operandSegmentSizes = array<i32: 1, 1>, peak = "20*N + 100", seconds = 2.000000e+00 : f64} : (!fsdp.whole, !fsdp.shard) -> ()
    %14 = "fsdp.reduce_scatter"(%3) {behind = 1 : i64} : (!fsdp.shard) -> !fsdp.reducing
    "fsdp.wait"(%14) : (!fsdp.reducing) -> ()
    %15 = "fsdp.all_gather"(%2) {ahead = 3 : i64} : (!fsdp.shard) -> !fsdp.gathering
    %16 = "fsdp.wait"(%15) : (!fsdp.gathering) -> !fsdp.whole
    "fsdp.backward"(%16, %2) {layer = "a", operandSegmentSizes = array<i32: 1, 1>, peak = "10*N + 100", seconds = 2.000000e+00 : f64} : (!fsdp.whole, !fsdp.shard) -> ()
    %17 = "fsdp.reduce_scatter"(%2) : (!fsdp.shard) -> !fsdp.reducing
    "fsdp.wait"(%17) : (!fsdp.reducing) -> ()
    "fsdp.update"(%0, %1) : (!fsdp.shard, !fsdp.shard) -> ()
    return
  }
}
// -----
// After sink-reduce-scatters: no change.
// -----
// After place-reshards:
module attributes {fsdp.costs = {budget = 700 : i64, elements = 10 : i64, gather_seconds_per_byte = 8.000000e-03 : f64, microbatches = 4 : i64, reduce_seconds_per_byte = 8.000000e-03 : f64}, fsdp.forecast = {activations = 300 : i64, budget = 700 : i64, compute_seconds = "6.0*M", parts = {activations = 200 : i64, "communication buffers" = 0 : i64, "gathered weights" = 200 : i64, gradients = 100 : i64, "optimizer state" = 0 : i64, other = 0 : i64, shards = 0 : i64, "whole gradients" = 150 : i64}, peak = 650 : i64, seconds = "1.6000200000000007 + 6.0*M", wire = "200 + 300*M"}, fsdp.off = {"deferred products" = "no weight's gradient in the last layers is a compiled matrix product"}, fsdp.pending = ["insert-all-reduces", "insert-recomputes", "assign-streams"], fsdp.version = 3 : i64} {
  func.func @step(%arg0: index) {
    %c0 = arith.constant 0 : index
    %c1 = arith.constant 1 : index
    %0 = "fsdp.weight"() {bytes = 100 : i64, fqn = "a"} : () -> !fsdp.shard
    %1 = "fsdp.weight"() {bytes = 100 : i64, fqn = "b"} : () -> !fsdp.shard
    %2 = "fsdp.bucket"(%0) {decision = "gather again, reduce each microbatch", label = "a", reason = "needs 100 B more, with 50 B spare"} : (!fsdp.shard) -> !fsdp.shard
    %3 = "fsdp.bucket"(%1) {decision = "keep for backward, keep across microbatches, reduce each microbatch", label = "b", reason = "saves 1.6e+03 ms of link time; needs 100 B more, with 50 B spare"} : (!fsdp.shard) -> !fsdp.shard
    %4 = arith.subi %arg0, %c1 : index
    "fsdp.microbatch"(%c0) : (index) -> ()
    %5 = "fsdp.all_gather"(%2) : (!fsdp.shard) -> !fsdp.gathering
    %6 = "fsdp.wait"(%5) : (!fsdp.gathering) -> !fsdp.whole
    "fsdp.forward"(%6) {layer = "a", live = "10*N", peak = "10*N", seconds = 1.000000e+00 : f64} : (!fsdp.whole) -> ()
    "fsdp.reshard"(%6) : (!fsdp.whole) -> ()
    %7 = "fsdp.all_gather"(%3) {ahead = 1 : i64} : (!fsdp.shard) -> !fsdp.gathering
    %8 = "fsdp.wait"(%7) : (!fsdp.gathering) -> !fsdp.whole
    "fsdp.forward"(%8) {layer = "b", live = "20*N", peak = "20*N", seconds = 1.000000e+00 : f64} : (!fsdp.whole) -> ()
    "fsdp.loss"() {live = "20*N", peak = "20*N"} : () -> ()
    "fsdp.backward"(%8, %3) {layer = "b", live = "10*N", operandSegmentSizes = array<i32: 1, 1>, peak = "20*N + 100", seconds = 2.000000e+00 : f64} : (!fsdp.whole, !fsdp.shard) -> ()
    %9 = "fsdp.reduce_scatter"(%3) {behind = 1 : i64} : (!fsdp.shard) -> !fsdp.reducing
    "fsdp.wait"(%9) : (!fsdp.reducing) -> ()
    %10 = "fsdp.all_gather"(%2) {ahead = 3 : i64} : (!fsdp.shard) -> !fsdp.gathering
    %11 = "fsdp.wait"(%10) : (!fsdp.gathering) -> !fsdp.whole
    "fsdp.backward"(%11, %2) {layer = "a", operandSegmentSizes = array<i32: 1, 1>, peak = "10*N + 100", seconds = 2.000000e+00 : f64} : (!fsdp.whole, !fsdp.shard) -> ()
    %12 = "fsdp.reduce_scatter"(%2) {behind = 2 : i64} : (!fsdp.shard) -> !fsdp.reducing
    "fsdp.wait"(%12) : (!fsdp.reducing) -> ()
    %13 = scf.for %arg1 = %c1 to %4 step %c1 iter_args(%arg2 = %11) -> (!fsdp.whole) {
      "fsdp.microbatch"(%arg1) : (index) -> ()
      "fsdp.forward"(%arg2) {layer = "a", live = "10*N", peak = "10*N", seconds = 1.000000e+00 : f64} : (!fsdp.whole) -> ()
      "fsdp.reshard"(%arg2) : (!fsdp.whole) -> ()
      "fsdp.forward"(%8) {layer = "b", live = "20*N", peak = "20*N", seconds = 1.000000e+00 : f64} : (!fsdp.whole) -> ()
      "fsdp.loss"() {live = "20*N", peak = "20*N"} : () -> ()
      "fsdp.backward"(%8, %3) {layer = "b", live = "10*N", operandSegmentSizes = array<i32: 1, 1>, peak = "20*N + 100", seconds = 2.000000e+00 : f64} : (!fsdp.whole, !fsdp.shard) -> ()
      %18 = "fsdp.reduce_scatter"(%3) {behind = 1 : i64} : (!fsdp.shard) -> !fsdp.reducing
      "fsdp.wait"(%18) : (!fsdp.reducing) -> ()
      %19 = "fsdp.all_gather"(%2) {ahead = 3 : i64} : (!fsdp.shard) -> !fsdp.gathering
      %20 = "fsdp.wait"(%19) : (!fsdp.gathering) -> !fsdp.whole
      "fsdp.backward"(%20, %2) {layer = "a", operandSegmentSizes = array<i32: 1, 1>, peak = "10*N + 100", seconds = 2.000000e+00 : f64} : (!fsdp.whole, !fsdp.shard) -> ()
      %21 = "fsdp.reduce_scatter"(%2) {behind = 2 : i64} : (!fsdp.shard) -> !fsdp.reducing
      "fsdp.wait"(%21) : (!fsdp.reducing) -> ()
      scf.yield %20 : !fsdp.whole
    }
    "fsdp.microbatch"(%4) : (index) -> ()
    "fsdp.forward"(%13) {layer = "a", live = "10*N", peak = "10*N", seconds = 1.000000e+00 : f64} : (!fsdp.whole) -> ()
    "fsdp.reshard"(%13) : (!fsdp.whole) -> ()
    "fsdp.forward"(%8) {layer = "b", live = "20*N", peak = "20*N", seconds = 1.000000e+00 : f64} : (!fsdp.whole) -> ()
    "fsdp.loss"() {live = "20*N", peak = "20*N"} : () -> ()
    "fsdp.backward"(%8, %3) {layer = "b", live = "10*N", operandSegmentSizes = array<i32: 1, 1>, peak = "20*N + 100", seconds = 2.000000e+00 : f64} : (!fsdp.whole, !fsdp.shard) -> ()
    "fsdp.reshard"(%8) : (!fsdp.whole) -> ()
    %14 = "fsdp.reduce_scatter"(%3) {behind = 1 : i64} : (!fsdp.shard) -> !fsdp.reducing
    "fsdp.wait"(%14) : (!fsdp.reducing) -> ()
    %15 = "fsdp.all_gather"(%2) {ahead = 3 : i64} : (!fsdp.shard) -> !fsdp.gathering
    %16 = "fsdp.wait"(%15) : (!fsdp.gathering) -> !fsdp.whole
    "fsdp.backward"(%16, %2) {layer = "a", operandSegmentSizes = array<i32: 1, 1>, peak = "10*N + 100", seconds = 2.000000e+00 : f64} : (!fsdp.whole, !fsdp.shard) -> ()
    "fsdp.reshard"(%16) : (!fsdp.whole) -> ()
    %17 = "fsdp.reduce_scatter"(%2) : (!fsdp.shard) -> !fsdp.reducing
    "fsdp.wait"(%17) : (!fsdp.reducing) -> ()
    "fsdp.update"(%0, %1) : (!fsdp.shard, !fsdp.shard) -> ()
    return
  }
}
// -----
// After prefetch:
module attributes {fsdp.costs = {budget = 700 : i64, elements = 10 : i64, gather_seconds_per_byte = 8.000000e-03 : f64, microbatches = 4 : i64, reduce_seconds_per_byte = 8.000000e-03 : f64}, fsdp.forecast = {activations = 300 : i64, budget = 700 : i64, compute_seconds = "6.0*M", parts = {activations = 200 : i64, "communication buffers" = 0 : i64, "gathered weights" = 200 : i64, gradients = 100 : i64, "optimizer state" = 0 : i64, other = 0 : i64, shards = 0 : i64, "whole gradients" = 150 : i64}, peak = 650 : i64, seconds = "1.6000200000000007 + 6.0*M", wire = "200 + 300*M"}, fsdp.off = {"deferred products" = "no weight's gradient in the last layers is a compiled matrix product"}, fsdp.pending = ["insert-all-reduces", "insert-recomputes", "assign-streams"], fsdp.version = 3 : i64} {
  func.func @step(%arg0: index) {
    %c0 = arith.constant 0 : index
    %c1 = arith.constant 1 : index
    %0 = "fsdp.weight"() {bytes = 100 : i64, fqn = "a"} : () -> !fsdp.shard
    %1 = "fsdp.weight"() {bytes = 100 : i64, fqn = "b"} : () -> !fsdp.shard
    %2 = "fsdp.bucket"(%0) {decision = "gather again, reduce each microbatch", label = "a", reason = "needs 100 B more, with 50 B spare"} : (!fsdp.shard) -> !fsdp.shard
    %3 = "fsdp.bucket"(%1) {decision = "keep for backward, keep across microbatches, reduce each microbatch", label = "b", reason = "saves 1.6e+03 ms of link time; needs 100 B more, with 50 B spare"} : (!fsdp.shard) -> !fsdp.shard
    %4 = arith.subi %arg0, %c1 : index
    "fsdp.microbatch"(%c0) : (index) -> ()
    %5 = "fsdp.all_gather"(%2) : (!fsdp.shard) -> !fsdp.gathering
    %6 = "fsdp.all_gather"(%3) : (!fsdp.shard) -> !fsdp.gathering
    %7 = "fsdp.wait"(%5) : (!fsdp.gathering) -> !fsdp.whole
    "fsdp.forward"(%7) {layer = "a", live = "10*N", peak = "10*N", seconds = 1.000000e+00 : f64} : (!fsdp.whole) -> ()
    "fsdp.reshard"(%7) : (!fsdp.whole) -> ()
    %8 = "fsdp.all_gather"(%2) : (!fsdp.shard) -> !fsdp.gathering
    %9 = "fsdp.wait"(%6) : (!fsdp.gathering) -> !fsdp.whole
    "fsdp.forward"(%9) {layer = "b", live = "20*N", peak = "20*N", seconds = 1.000000e+00 : f64} : (!fsdp.whole) -> ()
    "fsdp.loss"() {live = "20*N", peak = "20*N"} : () -> ()
    "fsdp.backward"(%9, %3) {layer = "b", live = "10*N", operandSegmentSizes = array<i32: 1, 1>, peak = "20*N + 100", seconds = 2.000000e+00 : f64} : (!fsdp.whole, !fsdp.shard) -> ()
    %10 = "fsdp.reduce_scatter"(%3) {behind = 1 : i64} : (!fsdp.shard) -> !fsdp.reducing
    "fsdp.wait"(%10) : (!fsdp.reducing) -> ()
    %11 = "fsdp.wait"(%8) : (!fsdp.gathering) -> !fsdp.whole
    "fsdp.backward"(%11, %2) {layer = "a", operandSegmentSizes = array<i32: 1, 1>, peak = "10*N + 100", seconds = 2.000000e+00 : f64} : (!fsdp.whole, !fsdp.shard) -> ()
    %12 = "fsdp.reduce_scatter"(%2) {behind = 2 : i64} : (!fsdp.shard) -> !fsdp.reducing
    "fsdp.wait"(%12) : (!fsdp.reducing) -> ()
    %13 = scf.for %arg1 = %c1 to %4 step %c1 iter_args(%arg2 = %11) -> (!fsdp.whole) {
      "fsdp.microbatch"(%arg1) : (index) -> ()
      "fsdp.forward"(%arg2) {layer = "a", live = "10*N", peak = "10*N", seconds = 1.000000e+00 : f64} : (!fsdp.whole) -> ()
      "fsdp.reshard"(%arg2) : (!fsdp.whole) -> ()
      %18 = "fsdp.all_gather"(%2) : (!fsdp.shard) -> !fsdp.gathering
      "fsdp.forward"(%9) {layer = "b", live = "20*N", peak = "20*N", seconds = 1.000000e+00 : f64} : (!fsdp.whole) -> ()
      "fsdp.loss"() {live = "20*N", peak = "20*N"} : () -> ()
      "fsdp.backward"(%9, %3) {layer = "b", live = "10*N", operandSegmentSizes = array<i32: 1, 1>, peak = "20*N + 100", seconds = 2.000000e+00 : f64} : (!fsdp.whole, !fsdp.shard) -> ()
      %19 = "fsdp.reduce_scatter"(%3) {behind = 1 : i64} : (!fsdp.shard) -> !fsdp.reducing
      "fsdp.wait"(%19) : (!fsdp.reducing) -> ()
      %20 = "fsdp.wait"(%18) : (!fsdp.gathering) -> !fsdp.whole
      "fsdp.backward"(%20, %2) {layer = "a", operandSegmentSizes = array<i32: 1, 1>, peak = "10*N + 100", seconds = 2.000000e+00 : f64} : (!fsdp.whole, !fsdp.shard) -> ()
      %21 = "fsdp.reduce_scatter"(%2) {behind = 2 : i64} : (!fsdp.shard) -> !fsdp.reducing
      "fsdp.wait"(%21) : (!fsdp.reducing) -> ()
      scf.yield %20 : !fsdp.whole
    }
    "fsdp.microbatch"(%4) : (index) -> ()
    "fsdp.forward"(%13) {layer = "a", live = "10*N", peak = "10*N", seconds = 1.000000e+00 : f64} : (!fsdp.whole) -> ()
    "fsdp.reshard"(%13) : (!fsdp.whole) -> ()
    %14 = "fsdp.all_gather"(%2) : (!fsdp.shard) -> !fsdp.gathering
    "fsdp.forward"(%9) {layer = "b", live = "20*N", peak = "20*N", seconds = 1.000000e+00 : f64} : (!fsdp.whole) -> ()
    "fsdp.loss"() {live = "20*N", peak = "20*N"} : () -> ()
    "fsdp.backward"(%9, %3) {layer = "b", live = "10*N", operandSegmentSizes = array<i32: 1, 1>, peak = "20*N + 100", seconds = 2.000000e+00 : f64} : (!fsdp.whole, !fsdp.shard) -> ()
    "fsdp.reshard"(%9) : (!fsdp.whole) -> ()
    %15 = "fsdp.reduce_scatter"(%3) {behind = 1 : i64} : (!fsdp.shard) -> !fsdp.reducing
    "fsdp.wait"(%15) : (!fsdp.reducing) -> ()
    %16 = "fsdp.wait"(%14) : (!fsdp.gathering) -> !fsdp.whole
    "fsdp.backward"(%16, %2) {layer = "a", operandSegmentSizes = array<i32: 1, 1>, peak = "10*N + 100", seconds = 2.000000e+00 : f64} : (!fsdp.whole, !fsdp.shard) -> ()
    "fsdp.reshard"(%16) : (!fsdp.whole) -> ()
    %17 = "fsdp.reduce_scatter"(%2) : (!fsdp.shard) -> !fsdp.reducing
    "fsdp.wait"(%17) : (!fsdp.reducing) -> ()
    "fsdp.update"(%0, %1) : (!fsdp.shard, !fsdp.shard) -> ()
    return
  }
}
// -----
// After overlap-reductions:
module attributes {fsdp.costs = {budget = 700 : i64, elements = 10 : i64, gather_seconds_per_byte = 8.000000e-03 : f64, microbatches = 4 : i64, reduce_seconds_per_byte = 8.000000e-03 : f64}, fsdp.forecast = {activations = 300 : i64, budget = 700 : i64, compute_seconds = "6.0*M", parts = {activations = 200 : i64, "communication buffers" = 0 : i64, "gathered weights" = 200 : i64, gradients = 100 : i64, "optimizer state" = 0 : i64, other = 0 : i64, shards = 0 : i64, "whole gradients" = 150 : i64}, peak = 650 : i64, seconds = "1.6000200000000007 + 6.0*M", wire = "200 + 300*M"}, fsdp.off = {"deferred products" = "no weight's gradient in the last layers is a compiled matrix product"}, fsdp.pending = ["insert-all-reduces", "insert-recomputes", "assign-streams"], fsdp.version = 3 : i64} {
  func.func @step(%arg0: index) {
    %c0 = arith.constant 0 : index
    %c1 = arith.constant 1 : index
    %0 = "fsdp.weight"() {bytes = 100 : i64, fqn = "a"} : () -> !fsdp.shard
    %1 = "fsdp.weight"() {bytes = 100 : i64, fqn = "b"} : () -> !fsdp.shard
    %2 = "fsdp.bucket"(%0) {decision = "gather again, reduce each microbatch", label = "a", reason = "needs 100 B more, with 50 B spare"} : (!fsdp.shard) -> !fsdp.shard
    %3 = "fsdp.bucket"(%1) {decision = "keep for backward, keep across microbatches, reduce each microbatch", label = "b", reason = "saves 1.6e+03 ms of link time; needs 100 B more, with 50 B spare"} : (!fsdp.shard) -> !fsdp.shard
    %4 = arith.subi %arg0, %c1 : index
    "fsdp.microbatch"(%c0) : (index) -> ()
    %5 = "fsdp.all_gather"(%2) : (!fsdp.shard) -> !fsdp.gathering
    %6 = "fsdp.all_gather"(%3) : (!fsdp.shard) -> !fsdp.gathering
    %7 = "fsdp.wait"(%5) : (!fsdp.gathering) -> !fsdp.whole
    "fsdp.forward"(%7) {layer = "a", live = "10*N", peak = "10*N", seconds = 1.000000e+00 : f64} : (!fsdp.whole) -> ()
    "fsdp.reshard"(%7) : (!fsdp.whole) -> ()
    %8 = "fsdp.all_gather"(%2) : (!fsdp.shard) -> !fsdp.gathering
    %9 = "fsdp.wait"(%6) : (!fsdp.gathering) -> !fsdp.whole
    "fsdp.forward"(%9) {layer = "b", live = "20*N", peak = "20*N", seconds = 1.000000e+00 : f64} : (!fsdp.whole) -> ()
    "fsdp.loss"() {live = "20*N", peak = "20*N"} : () -> ()
    "fsdp.backward"(%9, %3) {layer = "b", live = "10*N", operandSegmentSizes = array<i32: 1, 1>, peak = "20*N + 100", seconds = 2.000000e+00 : f64} : (!fsdp.whole, !fsdp.shard) -> ()
    %10 = "fsdp.reduce_scatter"(%3) : (!fsdp.shard) -> !fsdp.reducing
    %11 = "fsdp.wait"(%8) : (!fsdp.gathering) -> !fsdp.whole
    "fsdp.backward"(%11, %2) {layer = "a", operandSegmentSizes = array<i32: 1, 1>, peak = "10*N + 100", seconds = 2.000000e+00 : f64} : (!fsdp.whole, !fsdp.shard) -> ()
    %12 = "fsdp.reduce_scatter"(%2) : (!fsdp.shard) -> !fsdp.reducing
    "fsdp.wait"(%10) : (!fsdp.reducing) -> ()
    %13:2 = scf.for %arg1 = %c1 to %4 step %c1 iter_args(%arg2 = %11, %arg3 = %12) -> (!fsdp.whole, !fsdp.reducing) {
      "fsdp.microbatch"(%arg1) : (index) -> ()
      "fsdp.forward"(%arg2) {layer = "a", live = "10*N", peak = "10*N", seconds = 1.000000e+00 : f64} : (!fsdp.whole) -> ()
      "fsdp.reshard"(%arg2) : (!fsdp.whole) -> ()
      %18 = "fsdp.all_gather"(%2) : (!fsdp.shard) -> !fsdp.gathering
      "fsdp.forward"(%9) {layer = "b", live = "20*N", peak = "20*N", seconds = 1.000000e+00 : f64} : (!fsdp.whole) -> ()
      "fsdp.wait"(%arg3) : (!fsdp.reducing) -> ()
      "fsdp.loss"() {live = "20*N", peak = "20*N"} : () -> ()
      "fsdp.backward"(%9, %3) {layer = "b", live = "10*N", operandSegmentSizes = array<i32: 1, 1>, peak = "20*N + 100", seconds = 2.000000e+00 : f64} : (!fsdp.whole, !fsdp.shard) -> ()
      %19 = "fsdp.reduce_scatter"(%3) : (!fsdp.shard) -> !fsdp.reducing
      %20 = "fsdp.wait"(%18) : (!fsdp.gathering) -> !fsdp.whole
      "fsdp.backward"(%20, %2) {layer = "a", operandSegmentSizes = array<i32: 1, 1>, peak = "10*N + 100", seconds = 2.000000e+00 : f64} : (!fsdp.whole, !fsdp.shard) -> ()
      %21 = "fsdp.reduce_scatter"(%2) : (!fsdp.shard) -> !fsdp.reducing
      "fsdp.wait"(%19) : (!fsdp.reducing) -> ()
      scf.yield %20, %21 : !fsdp.whole, !fsdp.reducing
    }
    "fsdp.microbatch"(%4) : (index) -> ()
    "fsdp.forward"(%13#0) {layer = "a", live = "10*N", peak = "10*N", seconds = 1.000000e+00 : f64} : (!fsdp.whole) -> ()
    "fsdp.reshard"(%13#0) : (!fsdp.whole) -> ()
    %14 = "fsdp.all_gather"(%2) : (!fsdp.shard) -> !fsdp.gathering
    "fsdp.forward"(%9) {layer = "b", live = "20*N", peak = "20*N", seconds = 1.000000e+00 : f64} : (!fsdp.whole) -> ()
    "fsdp.wait"(%13#1) : (!fsdp.reducing) -> ()
    "fsdp.loss"() {live = "20*N", peak = "20*N"} : () -> ()
    "fsdp.backward"(%9, %3) {layer = "b", live = "10*N", operandSegmentSizes = array<i32: 1, 1>, peak = "20*N + 100", seconds = 2.000000e+00 : f64} : (!fsdp.whole, !fsdp.shard) -> ()
    "fsdp.reshard"(%9) : (!fsdp.whole) -> ()
    %15 = "fsdp.reduce_scatter"(%3) : (!fsdp.shard) -> !fsdp.reducing
    %16 = "fsdp.wait"(%14) : (!fsdp.gathering) -> !fsdp.whole
    "fsdp.backward"(%16, %2) {layer = "a", operandSegmentSizes = array<i32: 1, 1>, peak = "10*N + 100", seconds = 2.000000e+00 : f64} : (!fsdp.whole, !fsdp.shard) -> ()
    "fsdp.reshard"(%16) : (!fsdp.whole) -> ()
    %17 = "fsdp.reduce_scatter"(%2) : (!fsdp.shard) -> !fsdp.reducing
    "fsdp.wait"(%15) : (!fsdp.reducing) -> ()
    "fsdp.wait"(%17) : (!fsdp.reducing) -> ()
    "fsdp.update"(%0, %1) : (!fsdp.shard, !fsdp.shard) -> ()
    return
  }
}
// -----
// After insert-all-reduces:
module attributes {fsdp.costs = {budget = 700 : i64, elements = 10 : i64, gather_seconds_per_byte = 8.000000e-03 : f64, microbatches = 4 : i64, reduce_seconds_per_byte = 8.000000e-03 : f64}, fsdp.forecast = {activations = 300 : i64, budget = 700 : i64, compute_seconds = "6.0*M", parts = {activations = 200 : i64, "communication buffers" = 0 : i64, "gathered weights" = 200 : i64, gradients = 100 : i64, "optimizer state" = 0 : i64, other = 0 : i64, shards = 0 : i64, "whole gradients" = 150 : i64}, peak = 650 : i64, seconds = "1.6000200000000007 + 6.0*M", wire = "200 + 300*M"}, fsdp.off = {"deferred products" = "no weight's gradient in the last layers is a compiled matrix product"}, fsdp.pending = ["insert-recomputes", "assign-streams"], fsdp.version = 3 : i64} {
  func.func @step(%arg0: index) {
    %c0 = arith.constant 0 : index
    %c1 = arith.constant 1 : index
    %0 = "fsdp.weight"() {bytes = 100 : i64, fqn = "a"} : () -> !fsdp.shard
    %1 = "fsdp.weight"() {bytes = 100 : i64, fqn = "b"} : () -> !fsdp.shard
    %2 = "fsdp.bucket"(%0) {decision = "gather again, reduce each microbatch", label = "a", reason = "needs 100 B more, with 50 B spare"} : (!fsdp.shard) -> !fsdp.shard
    %3 = "fsdp.bucket"(%1) {decision = "keep for backward, keep across microbatches, reduce each microbatch", label = "b", reason = "saves 1.6e+03 ms of link time; needs 100 B more, with 50 B spare"} : (!fsdp.shard) -> !fsdp.shard
    %4 = arith.subi %arg0, %c1 : index
    "fsdp.microbatch"(%c0) : (index) -> ()
    %5 = "fsdp.all_gather"(%2) : (!fsdp.shard) -> !fsdp.gathering
    %6 = "fsdp.all_gather"(%3) : (!fsdp.shard) -> !fsdp.gathering
    %7 = "fsdp.wait"(%5) : (!fsdp.gathering) -> !fsdp.whole
    "fsdp.forward"(%7) {layer = "a", live = "10*N", peak = "10*N", seconds = 1.000000e+00 : f64} : (!fsdp.whole) -> ()
    "fsdp.reshard"(%7) : (!fsdp.whole) -> ()
    %8 = "fsdp.all_gather"(%2) : (!fsdp.shard) -> !fsdp.gathering
    %9 = "fsdp.wait"(%6) : (!fsdp.gathering) -> !fsdp.whole
    "fsdp.forward"(%9) {layer = "b", live = "20*N", peak = "20*N", seconds = 1.000000e+00 : f64} : (!fsdp.whole) -> ()
    "fsdp.loss"() {live = "20*N", peak = "20*N"} : () -> ()
    "fsdp.backward"(%9, %3) {layer = "b", live = "10*N", operandSegmentSizes = array<i32: 1, 1>, peak = "20*N + 100", seconds = 2.000000e+00 : f64} : (!fsdp.whole, !fsdp.shard) -> ()
    %10 = "fsdp.reduce_scatter"(%3) : (!fsdp.shard) -> !fsdp.reducing
    %11 = "fsdp.wait"(%8) : (!fsdp.gathering) -> !fsdp.whole
    "fsdp.backward"(%11, %2) {layer = "a", operandSegmentSizes = array<i32: 1, 1>, peak = "10*N + 100", seconds = 2.000000e+00 : f64} : (!fsdp.whole, !fsdp.shard) -> ()
    %12 = "fsdp.reduce_scatter"(%2) : (!fsdp.shard) -> !fsdp.reducing
    "fsdp.wait"(%10) : (!fsdp.reducing) -> ()
    %13:2 = scf.for %arg1 = %c1 to %4 step %c1 iter_args(%arg2 = %11, %arg3 = %12) -> (!fsdp.whole, !fsdp.reducing) {
      "fsdp.microbatch"(%arg1) : (index) -> ()
      "fsdp.forward"(%arg2) {layer = "a", live = "10*N", peak = "10*N", seconds = 1.000000e+00 : f64} : (!fsdp.whole) -> ()
      "fsdp.reshard"(%arg2) : (!fsdp.whole) -> ()
      %18 = "fsdp.all_gather"(%2) : (!fsdp.shard) -> !fsdp.gathering
      "fsdp.forward"(%9) {layer = "b", live = "20*N", peak = "20*N", seconds = 1.000000e+00 : f64} : (!fsdp.whole) -> ()
      "fsdp.wait"(%arg3) : (!fsdp.reducing) -> ()
      "fsdp.loss"() {live = "20*N", peak = "20*N"} : () -> ()
      "fsdp.backward"(%9, %3) {layer = "b", live = "10*N", operandSegmentSizes = array<i32: 1, 1>, peak = "20*N + 100", seconds = 2.000000e+00 : f64} : (!fsdp.whole, !fsdp.shard) -> ()
      %19 = "fsdp.reduce_scatter"(%3) : (!fsdp.shard) -> !fsdp.reducing
      %20 = "fsdp.wait"(%18) : (!fsdp.gathering) -> !fsdp.whole
      "fsdp.backward"(%20, %2) {layer = "a", operandSegmentSizes = array<i32: 1, 1>, peak = "10*N + 100", seconds = 2.000000e+00 : f64} : (!fsdp.whole, !fsdp.shard) -> ()
      %21 = "fsdp.reduce_scatter"(%2) : (!fsdp.shard) -> !fsdp.reducing
      "fsdp.wait"(%19) : (!fsdp.reducing) -> ()
      scf.yield %20, %21 : !fsdp.whole, !fsdp.reducing
    }
    "fsdp.microbatch"(%4) : (index) -> ()
    "fsdp.forward"(%13#0) {layer = "a", live = "10*N", peak = "10*N", seconds = 1.000000e+00 : f64} : (!fsdp.whole) -> ()
    "fsdp.reshard"(%13#0) : (!fsdp.whole) -> ()
    %14 = "fsdp.all_gather"(%2) : (!fsdp.shard) -> !fsdp.gathering
    "fsdp.forward"(%9) {layer = "b", live = "20*N", peak = "20*N", seconds = 1.000000e+00 : f64} : (!fsdp.whole) -> ()
    "fsdp.wait"(%13#1) : (!fsdp.reducing) -> ()
    "fsdp.loss"() {live = "20*N", peak = "20*N"} : () -> ()
    "fsdp.backward"(%9, %3) {layer = "b", live = "10*N", operandSegmentSizes = array<i32: 1, 1>, peak = "20*N + 100", seconds = 2.000000e+00 : f64} : (!fsdp.whole, !fsdp.shard) -> ()
    "fsdp.reshard"(%9) : (!fsdp.whole) -> ()
    %15 = "fsdp.reduce_scatter"(%3) : (!fsdp.shard) -> !fsdp.reducing
    %16 = "fsdp.wait"(%14) : (!fsdp.gathering) -> !fsdp.whole
    "fsdp.backward"(%16, %2) {layer = "a", operandSegmentSizes = array<i32: 1, 1>, peak = "10*N + 100", seconds = 2.000000e+00 : f64} : (!fsdp.whole, !fsdp.shard) -> ()
    "fsdp.reshard"(%16) : (!fsdp.whole) -> ()
    %17 = "fsdp.reduce_scatter"(%2) : (!fsdp.shard) -> !fsdp.reducing
    "fsdp.wait"(%15) : (!fsdp.reducing) -> ()
    "fsdp.wait"(%17) : (!fsdp.reducing) -> ()
    "fsdp.update"(%0, %1) : (!fsdp.shard, !fsdp.shard) -> ()
    return
  }
}
// -----
// After apply-reshard-settings: no change.
// -----
// After insert-recomputes:
module attributes {fsdp.costs = {budget = 700 : i64, elements = 10 : i64, gather_seconds_per_byte = 8.000000e-03 : f64, microbatches = 4 : i64, reduce_seconds_per_byte = 8.000000e-03 : f64}, fsdp.forecast = {activations = 300 : i64, budget = 700 : i64, compute_seconds = "6.0*M", parts = {activations = 200 : i64, "communication buffers" = 0 : i64, "gathered weights" = 200 : i64, gradients = 100 : i64, "optimizer state" = 0 : i64, other = 0 : i64, shards = 0 : i64, "whole gradients" = 150 : i64}, peak = 650 : i64, seconds = "1.6000200000000007 + 6.0*M", wire = "200 + 300*M"}, fsdp.off = {"deferred products" = "no weight's gradient in the last layers is a compiled matrix product"}, fsdp.pending = ["assign-streams"], fsdp.version = 3 : i64} {
  func.func @step(%arg0: index) {
    %c0 = arith.constant 0 : index
    %c1 = arith.constant 1 : index
    %0 = "fsdp.weight"() {bytes = 100 : i64, fqn = "a"} : () -> !fsdp.shard
    %1 = "fsdp.weight"() {bytes = 100 : i64, fqn = "b"} : () -> !fsdp.shard
    %2 = "fsdp.bucket"(%0) {decision = "gather again, reduce each microbatch", label = "a", reason = "needs 100 B more, with 50 B spare"} : (!fsdp.shard) -> !fsdp.shard
    %3 = "fsdp.bucket"(%1) {decision = "keep for backward, keep across microbatches, reduce each microbatch", label = "b", reason = "saves 1.6e+03 ms of link time; needs 100 B more, with 50 B spare"} : (!fsdp.shard) -> !fsdp.shard
    %4 = arith.subi %arg0, %c1 : index
    "fsdp.microbatch"(%c0) : (index) -> ()
    %5 = "fsdp.all_gather"(%2) : (!fsdp.shard) -> !fsdp.gathering
    %6 = "fsdp.all_gather"(%3) : (!fsdp.shard) -> !fsdp.gathering
    %7 = "fsdp.wait"(%5) : (!fsdp.gathering) -> !fsdp.whole
    "fsdp.forward"(%7) {layer = "a", live = "10*N", peak = "10*N", seconds = 1.000000e+00 : f64} : (!fsdp.whole) -> ()
    "fsdp.reshard"(%7) : (!fsdp.whole) -> ()
    %8 = "fsdp.all_gather"(%2) : (!fsdp.shard) -> !fsdp.gathering
    %9 = "fsdp.wait"(%6) : (!fsdp.gathering) -> !fsdp.whole
    "fsdp.forward"(%9) {layer = "b", live = "20*N", peak = "20*N", seconds = 1.000000e+00 : f64} : (!fsdp.whole) -> ()
    "fsdp.loss"() {live = "20*N", peak = "20*N"} : () -> ()
    "fsdp.backward"(%9, %3) {layer = "b", live = "10*N", operandSegmentSizes = array<i32: 1, 1>, peak = "20*N + 100", seconds = 2.000000e+00 : f64} : (!fsdp.whole, !fsdp.shard) -> ()
    %10 = "fsdp.reduce_scatter"(%3) : (!fsdp.shard) -> !fsdp.reducing
    %11 = "fsdp.wait"(%8) : (!fsdp.gathering) -> !fsdp.whole
    "fsdp.backward"(%11, %2) {layer = "a", operandSegmentSizes = array<i32: 1, 1>, peak = "10*N + 100", seconds = 2.000000e+00 : f64} : (!fsdp.whole, !fsdp.shard) -> ()
    %12 = "fsdp.reduce_scatter"(%2) : (!fsdp.shard) -> !fsdp.reducing
    "fsdp.wait"(%10) : (!fsdp.reducing) -> ()
    %13:2 = scf.for %arg1 = %c1 to %4 step %c1 iter_args(%arg2 = %11, %arg3 = %12) -> (!fsdp.whole, !fsdp.reducing) {
      "fsdp.microbatch"(%arg1) : (index) -> ()
      "fsdp.forward"(%arg2) {layer = "a", live = "10*N", peak = "10*N", seconds = 1.000000e+00 : f64} : (!fsdp.whole) -> ()
      "fsdp.reshard"(%arg2) : (!fsdp.whole) -> ()
      %18 = "fsdp.all_gather"(%2) : (!fsdp.shard) -> !fsdp.gathering
      "fsdp.forward"(%9) {layer = "b", live = "20*N", peak = "20*N", seconds = 1.000000e+00 : f64} : (!fsdp.whole) -> ()
      "fsdp.wait"(%arg3) : (!fsdp.reducing) -> ()
      "fsdp.loss"() {live = "20*N", peak = "20*N"} : () -> ()
      "fsdp.backward"(%9, %3) {layer = "b", live = "10*N", operandSegmentSizes = array<i32: 1, 1>, peak = "20*N + 100", seconds = 2.000000e+00 : f64} : (!fsdp.whole, !fsdp.shard) -> ()
      %19 = "fsdp.reduce_scatter"(%3) : (!fsdp.shard) -> !fsdp.reducing
      %20 = "fsdp.wait"(%18) : (!fsdp.gathering) -> !fsdp.whole
      "fsdp.backward"(%20, %2) {layer = "a", operandSegmentSizes = array<i32: 1, 1>, peak = "10*N + 100", seconds = 2.000000e+00 : f64} : (!fsdp.whole, !fsdp.shard) -> ()
      %21 = "fsdp.reduce_scatter"(%2) : (!fsdp.shard) -> !fsdp.reducing
      "fsdp.wait"(%19) : (!fsdp.reducing) -> ()
      scf.yield %20, %21 : !fsdp.whole, !fsdp.reducing
    }
    "fsdp.microbatch"(%4) : (index) -> ()
    "fsdp.forward"(%13#0) {layer = "a", live = "10*N", peak = "10*N", seconds = 1.000000e+00 : f64} : (!fsdp.whole) -> ()
    "fsdp.reshard"(%13#0) : (!fsdp.whole) -> ()
    %14 = "fsdp.all_gather"(%2) : (!fsdp.shard) -> !fsdp.gathering
    "fsdp.forward"(%9) {layer = "b", live = "20*N", peak = "20*N", seconds = 1.000000e+00 : f64} : (!fsdp.whole) -> ()
    "fsdp.wait"(%13#1) : (!fsdp.reducing) -> ()
    "fsdp.loss"() {live = "20*N", peak = "20*N"} : () -> ()
    "fsdp.backward"(%9, %3) {layer = "b", live = "10*N", operandSegmentSizes = array<i32: 1, 1>, peak = "20*N + 100", seconds = 2.000000e+00 : f64} : (!fsdp.whole, !fsdp.shard) -> ()
    "fsdp.reshard"(%9) : (!fsdp.whole) -> ()
    %15 = "fsdp.reduce_scatter"(%3) : (!fsdp.shard) -> !fsdp.reducing
    %16 = "fsdp.wait"(%14) : (!fsdp.gathering) -> !fsdp.whole
    "fsdp.backward"(%16, %2) {layer = "a", operandSegmentSizes = array<i32: 1, 1>, peak = "10*N + 100", seconds = 2.000000e+00 : f64} : (!fsdp.whole, !fsdp.shard) -> ()
    "fsdp.reshard"(%16) : (!fsdp.whole) -> ()
    %17 = "fsdp.reduce_scatter"(%2) : (!fsdp.shard) -> !fsdp.reducing
    "fsdp.wait"(%15) : (!fsdp.reducing) -> ()
    "fsdp.wait"(%17) : (!fsdp.reducing) -> ()
    "fsdp.update"(%0, %1) : (!fsdp.shard, !fsdp.shard) -> ()
    return
  }
}
// -----
// After gather-early:
module attributes {fsdp.costs = {budget = 700 : i64, elements = 10 : i64, gather_seconds_per_byte = 8.000000e-03 : f64, microbatches = 4 : i64, reduce_seconds_per_byte = 8.000000e-03 : f64}, fsdp.forecast = {activations = 300 : i64, budget = 700 : i64, compute_seconds = "6.0*M", parts = {activations = 200 : i64, "communication buffers" = 0 : i64, "gathered weights" = 200 : i64, gradients = 100 : i64, "optimizer state" = 0 : i64, other = 0 : i64, shards = 0 : i64, "whole gradients" = 150 : i64}, peak = 650 : i64, seconds = "1.6000200000000007 + 6.0*M", wire = "200 + 300*M"}, fsdp.off = {"deferred products" = "no weight's gradient in the last layers is a compiled matrix product", "early gathers" = "the optimizer's step has not been timed"}, fsdp.pending = ["assign-streams"], fsdp.version = 3 : i64} {
  func.func @step(%arg0: index) {
    %c0 = arith.constant 0 : index
    %c1 = arith.constant 1 : index
    %0 = "fsdp.weight"() {bytes = 100 : i64, fqn = "a"} : () -> !fsdp.shard
    %1 = "fsdp.weight"() {bytes = 100 : i64, fqn = "b"} : () -> !fsdp.shard
    %2 = "fsdp.bucket"(%0) {decision = "gather again, reduce each microbatch", label = "a", reason = "needs 100 B more, with 50 B spare"} : (!fsdp.shard) -> !fsdp.shard
    %3 = "fsdp.bucket"(%1) {decision = "keep for backward, keep across microbatches, reduce each microbatch", label = "b", reason = "saves 1.6e+03 ms of link time; needs 100 B more, with 50 B spare"} : (!fsdp.shard) -> !fsdp.shard
    %4 = arith.subi %arg0, %c1 : index
    "fsdp.microbatch"(%c0) : (index) -> ()
    %5 = "fsdp.all_gather"(%2) : (!fsdp.shard) -> !fsdp.gathering
    %6 = "fsdp.all_gather"(%3) : (!fsdp.shard) -> !fsdp.gathering
    %7 = "fsdp.wait"(%5) : (!fsdp.gathering) -> !fsdp.whole
    "fsdp.forward"(%7) {layer = "a", live = "10*N", peak = "10*N", seconds = 1.000000e+00 : f64} : (!fsdp.whole) -> ()
    "fsdp.reshard"(%7) : (!fsdp.whole) -> ()
    %8 = "fsdp.all_gather"(%2) : (!fsdp.shard) -> !fsdp.gathering
    %9 = "fsdp.wait"(%6) : (!fsdp.gathering) -> !fsdp.whole
    "fsdp.forward"(%9) {layer = "b", live = "20*N", peak = "20*N", seconds = 1.000000e+00 : f64} : (!fsdp.whole) -> ()
    "fsdp.loss"() {live = "20*N", peak = "20*N"} : () -> ()
    "fsdp.backward"(%9, %3) {layer = "b", live = "10*N", operandSegmentSizes = array<i32: 1, 1>, peak = "20*N + 100", seconds = 2.000000e+00 : f64} : (!fsdp.whole, !fsdp.shard) -> ()
    %10 = "fsdp.reduce_scatter"(%3) : (!fsdp.shard) -> !fsdp.reducing
    %11 = "fsdp.wait"(%8) : (!fsdp.gathering) -> !fsdp.whole
    "fsdp.backward"(%11, %2) {layer = "a", operandSegmentSizes = array<i32: 1, 1>, peak = "10*N + 100", seconds = 2.000000e+00 : f64} : (!fsdp.whole, !fsdp.shard) -> ()
    %12 = "fsdp.reduce_scatter"(%2) : (!fsdp.shard) -> !fsdp.reducing
    "fsdp.wait"(%10) : (!fsdp.reducing) -> ()
    %13:2 = scf.for %arg1 = %c1 to %4 step %c1 iter_args(%arg2 = %11, %arg3 = %12) -> (!fsdp.whole, !fsdp.reducing) {
      "fsdp.microbatch"(%arg1) : (index) -> ()
      "fsdp.forward"(%arg2) {layer = "a", live = "10*N", peak = "10*N", seconds = 1.000000e+00 : f64} : (!fsdp.whole) -> ()
      "fsdp.reshard"(%arg2) : (!fsdp.whole) -> ()
      %18 = "fsdp.all_gather"(%2) : (!fsdp.shard) -> !fsdp.gathering
      "fsdp.forward"(%9) {layer = "b", live = "20*N", peak = "20*N", seconds = 1.000000e+00 : f64} : (!fsdp.whole) -> ()
      "fsdp.wait"(%arg3) : (!fsdp.reducing) -> ()
      "fsdp.loss"() {live = "20*N", peak = "20*N"} : () -> ()
      "fsdp.backward"(%9, %3) {layer = "b", live = "10*N", operandSegmentSizes = array<i32: 1, 1>, peak = "20*N + 100", seconds = 2.000000e+00 : f64} : (!fsdp.whole, !fsdp.shard) -> ()
      %19 = "fsdp.reduce_scatter"(%3) : (!fsdp.shard) -> !fsdp.reducing
      %20 = "fsdp.wait"(%18) : (!fsdp.gathering) -> !fsdp.whole
      "fsdp.backward"(%20, %2) {layer = "a", operandSegmentSizes = array<i32: 1, 1>, peak = "10*N + 100", seconds = 2.000000e+00 : f64} : (!fsdp.whole, !fsdp.shard) -> ()
      %21 = "fsdp.reduce_scatter"(%2) : (!fsdp.shard) -> !fsdp.reducing
      "fsdp.wait"(%19) : (!fsdp.reducing) -> ()
      scf.yield %20, %21 : !fsdp.whole, !fsdp.reducing
    }
    "fsdp.microbatch"(%4) : (index) -> ()
    "fsdp.forward"(%13#0) {layer = "a", live = "10*N", peak = "10*N", seconds = 1.000000e+00 : f64} : (!fsdp.whole) -> ()
    "fsdp.reshard"(%13#0) : (!fsdp.whole) -> ()
    %14 = "fsdp.all_gather"(%2) : (!fsdp.shard) -> !fsdp.gathering
    "fsdp.forward"(%9) {layer = "b", live = "20*N", peak = "20*N", seconds = 1.000000e+00 : f64} : (!fsdp.whole) -> ()
    "fsdp.wait"(%13#1) : (!fsdp.reducing) -> ()
    "fsdp.loss"() {live = "20*N", peak = "20*N"} : () -> ()
    "fsdp.backward"(%9, %3) {layer = "b", live = "10*N", operandSegmentSizes = array<i32: 1, 1>, peak = "20*N + 100", seconds = 2.000000e+00 : f64} : (!fsdp.whole, !fsdp.shard) -> ()
    "fsdp.reshard"(%9) : (!fsdp.whole) -> ()
    %15 = "fsdp.reduce_scatter"(%3) : (!fsdp.shard) -> !fsdp.reducing
    %16 = "fsdp.wait"(%14) : (!fsdp.gathering) -> !fsdp.whole
    "fsdp.backward"(%16, %2) {layer = "a", operandSegmentSizes = array<i32: 1, 1>, peak = "10*N + 100", seconds = 2.000000e+00 : f64} : (!fsdp.whole, !fsdp.shard) -> ()
    "fsdp.reshard"(%16) : (!fsdp.whole) -> ()
    %17 = "fsdp.reduce_scatter"(%2) : (!fsdp.shard) -> !fsdp.reducing
    "fsdp.wait"(%15) : (!fsdp.reducing) -> ()
    "fsdp.wait"(%17) : (!fsdp.reducing) -> ()
    "fsdp.update"(%0, %1) : (!fsdp.shard, !fsdp.shard) -> ()
    return
  }
}
// -----
// After assign-streams:
module attributes {fsdp.costs = {budget = 700 : i64, elements = 10 : i64, gather_seconds_per_byte = 8.000000e-03 : f64, microbatches = 4 : i64, reduce_seconds_per_byte = 8.000000e-03 : f64}, fsdp.forecast = {activations = 300 : i64, budget = 700 : i64, compute_seconds = "6.0*M", parts = {activations = 200 : i64, "communication buffers" = 0 : i64, "gathered weights" = 200 : i64, gradients = 100 : i64, "optimizer state" = 0 : i64, other = 0 : i64, shards = 0 : i64, "whole gradients" = 150 : i64}, peak = 650 : i64, seconds = "1.6000200000000007 + 6.0*M", wire = "200 + 300*M"}, fsdp.off = {"deferred products" = "no weight's gradient in the last layers is a compiled matrix product", "early gathers" = "the optimizer's step has not been timed"}, fsdp.version = 3 : i64} {
  func.func @step(%arg0: index) {
    %c0 = arith.constant 0 : index
    %c1 = arith.constant 1 : index
    %0 = "fsdp.weight"() {bytes = 100 : i64, fqn = "a"} : () -> !fsdp.shard
    %1 = "fsdp.weight"() {bytes = 100 : i64, fqn = "b"} : () -> !fsdp.shard
    %2 = "fsdp.bucket"(%0) {decision = "gather again, reduce each microbatch", label = "a", reason = "needs 100 B more, with 50 B spare"} : (!fsdp.shard) -> !fsdp.shard
    %3 = "fsdp.bucket"(%1) {decision = "keep for backward, keep across microbatches, reduce each microbatch", label = "b", reason = "saves 1.6e+03 ms of link time; needs 100 B more, with 50 B spare"} : (!fsdp.shard) -> !fsdp.shard
    %4 = arith.subi %arg0, %c1 : index
    "fsdp.microbatch"(%c0) : (index) -> ()
    %5 = "fsdp.all_gather"(%2) {stream = "gather"} : (!fsdp.shard) -> !fsdp.gathering
    %6 = "fsdp.all_gather"(%3) {stream = "gather"} : (!fsdp.shard) -> !fsdp.gathering
    %7 = "fsdp.wait"(%5) : (!fsdp.gathering) -> !fsdp.whole
    "fsdp.forward"(%7) {layer = "a", live = "10*N", peak = "10*N", seconds = 1.000000e+00 : f64} : (!fsdp.whole) -> ()
    "fsdp.reshard"(%7) : (!fsdp.whole) -> ()
    %8 = "fsdp.all_gather"(%2) {stream = "gather"} : (!fsdp.shard) -> !fsdp.gathering
    %9 = "fsdp.wait"(%6) : (!fsdp.gathering) -> !fsdp.whole
    "fsdp.forward"(%9) {layer = "b", live = "20*N", peak = "20*N", seconds = 1.000000e+00 : f64} : (!fsdp.whole) -> ()
    "fsdp.loss"() {live = "20*N", peak = "20*N"} : () -> ()
    "fsdp.backward"(%9, %3) {layer = "b", live = "10*N", operandSegmentSizes = array<i32: 1, 1>, peak = "20*N + 100", seconds = 2.000000e+00 : f64} : (!fsdp.whole, !fsdp.shard) -> ()
    %10 = "fsdp.reduce_scatter"(%3) {stream = "reduce"} : (!fsdp.shard) -> !fsdp.reducing
    %11 = "fsdp.wait"(%8) : (!fsdp.gathering) -> !fsdp.whole
    "fsdp.backward"(%11, %2) {layer = "a", operandSegmentSizes = array<i32: 1, 1>, peak = "10*N + 100", seconds = 2.000000e+00 : f64} : (!fsdp.whole, !fsdp.shard) -> ()
    %12 = "fsdp.reduce_scatter"(%2) {stream = "reduce"} : (!fsdp.shard) -> !fsdp.reducing
    "fsdp.wait"(%10) : (!fsdp.reducing) -> ()
    %13:2 = scf.for %arg1 = %c1 to %4 step %c1 iter_args(%arg2 = %11, %arg3 = %12) -> (!fsdp.whole, !fsdp.reducing) {
      "fsdp.microbatch"(%arg1) : (index) -> ()
      "fsdp.forward"(%arg2) {layer = "a", live = "10*N", peak = "10*N", seconds = 1.000000e+00 : f64} : (!fsdp.whole) -> ()
      "fsdp.reshard"(%arg2) : (!fsdp.whole) -> ()
      %18 = "fsdp.all_gather"(%2) {stream = "gather"} : (!fsdp.shard) -> !fsdp.gathering
      "fsdp.forward"(%9) {layer = "b", live = "20*N", peak = "20*N", seconds = 1.000000e+00 : f64} : (!fsdp.whole) -> ()
      "fsdp.wait"(%arg3) : (!fsdp.reducing) -> ()
      "fsdp.loss"() {live = "20*N", peak = "20*N"} : () -> ()
      "fsdp.backward"(%9, %3) {layer = "b", live = "10*N", operandSegmentSizes = array<i32: 1, 1>, peak = "20*N + 100", seconds = 2.000000e+00 : f64} : (!fsdp.whole, !fsdp.shard) -> ()
      %19 = "fsdp.reduce_scatter"(%3) {stream = "reduce"} : (!fsdp.shard) -> !fsdp.reducing
      %20 = "fsdp.wait"(%18) : (!fsdp.gathering) -> !fsdp.whole
      "fsdp.backward"(%20, %2) {layer = "a", operandSegmentSizes = array<i32: 1, 1>, peak = "10*N + 100", seconds = 2.000000e+00 : f64} : (!fsdp.whole, !fsdp.shard) -> ()
      %21 = "fsdp.reduce_scatter"(%2) {stream = "reduce"} : (!fsdp.shard) -> !fsdp.reducing
      "fsdp.wait"(%19) : (!fsdp.reducing) -> ()
      scf.yield %20, %21 : !fsdp.whole, !fsdp.reducing
    }
    "fsdp.microbatch"(%4) : (index) -> ()
    "fsdp.forward"(%13#0) {layer = "a", live = "10*N", peak = "10*N", seconds = 1.000000e+00 : f64} : (!fsdp.whole) -> ()
    "fsdp.reshard"(%13#0) : (!fsdp.whole) -> ()
    %14 = "fsdp.all_gather"(%2) {stream = "gather"} : (!fsdp.shard) -> !fsdp.gathering
    "fsdp.forward"(%9) {layer = "b", live = "20*N", peak = "20*N", seconds = 1.000000e+00 : f64} : (!fsdp.whole) -> ()
    "fsdp.wait"(%13#1) : (!fsdp.reducing) -> ()
    "fsdp.loss"() {live = "20*N", peak = "20*N"} : () -> ()
    "fsdp.backward"(%9, %3) {layer = "b", live = "10*N", operandSegmentSizes = array<i32: 1, 1>, peak = "20*N + 100", seconds = 2.000000e+00 : f64} : (!fsdp.whole, !fsdp.shard) -> ()
    "fsdp.reshard"(%9) : (!fsdp.whole) -> ()
    %15 = "fsdp.reduce_scatter"(%3) {stream = "reduce"} : (!fsdp.shard) -> !fsdp.reducing
    %16 = "fsdp.wait"(%14) : (!fsdp.gathering) -> !fsdp.whole
    "fsdp.backward"(%16, %2) {layer = "a", operandSegmentSizes = array<i32: 1, 1>, peak = "10*N + 100", seconds = 2.000000e+00 : f64} : (!fsdp.whole, !fsdp.shard) -> ()
    "fsdp.reshard"(%16) : (!fsdp.whole) -> ()
    %17 = "fsdp.reduce_scatter"(%2) {stream = "reduce"} : (!fsdp.shard) -> !fsdp.reducing
    "fsdp.wait"(%15) : (!fsdp.reducing) -> ()
    "fsdp.wait"(%17) : (!fsdp.reducing) -> ()
    "fsdp.update"(%0, %1) : (!fsdp.shard, !fsdp.shard) -> ()
    return
  }
}
// -----
// After verify: no change.

// With room, weights are kept and collectives overlap.
// RUN: --insert-all-gathers --insert-reduce-scatters --plan
module attributes {fsdp.costs = {elements = 10 : i64, gather_seconds_per_byte = 8.000000e-03 : f64, lost_seconds_per_byte = 1.000000e-03 : f64, reduce_seconds_per_byte = 8.000000e-03 : f64}, fsdp.forecast = {activations = 300 : i64, budget = 4611686018427387904 : i64, compute_seconds = "6.0*M", parts = {activations = 300 : i64, "communication buffers" = 0 : i64, "gathered weights" = 200 : i64, gradients = 0 : i64, "optimizer state" = 0 : i64, other = 0 : i64, shards = 0 : i64, "whole gradients" = 0 : i64}, peak = 500 : i64, seconds = "0.0 + 7.600020000000001*M", wire = "0 + 400*M"}, fsdp.pending = ["place-reshards", "insert-all-reduces", "insert-recomputes", "assign-streams"], fsdp.version = 3 : i64} {
  func.func @step(%arg0: index) {
    %c0 = arith.constant 0 : index
    %c1 = arith.constant 1 : index
    %0 = "fsdp.weight"() {bytes = 100 : i64, decision = "keep for backward", fqn = "a", reason = "saves 800 ms of link time"} : () -> !fsdp.shard
    %1 = "fsdp.weight"() {bytes = 100 : i64, decision = "keep for backward", fqn = "b", reason = "saves 800 ms of link time"} : () -> !fsdp.shard
    scf.for %arg1 = %c0 to %arg0 step %c1 {
      "fsdp.microbatch"(%arg1) : (index) -> ()
      %2 = "fsdp.all_gather"(%0) : (!fsdp.shard) -> !fsdp.gathering
      %3 = "fsdp.wait"(%2) : (!fsdp.gathering) -> !fsdp.whole
      "fsdp.forward"(%3) {layer = "a", live = "10*N", peak = "10*N", seconds = 1.000000e+00 : f64} : (!fsdp.whole) -> ()
      %4 = "fsdp.all_gather"(%1) {ahead = 1 : i64} : (!fsdp.shard) -> !fsdp.gathering
      %5 = "fsdp.wait"(%4) : (!fsdp.gathering) -> !fsdp.whole
      "fsdp.forward"(%5) {layer = "b", live = "20*N", peak = "20*N", seconds = 1.000000e+00 : f64} : (!fsdp.whole) -> ()
      "fsdp.loss"() {live = "20*N", peak = "20*N"} : () -> ()
      %6 = "fsdp.all_gather"(%1) {keep = true} : (!fsdp.shard) -> !fsdp.gathering
      %7 = "fsdp.wait"(%6) : (!fsdp.gathering) -> !fsdp.whole
      "fsdp.backward"(%7, %1) {layer = "b", live = "10*N", operandSegmentSizes = array<i32: 1, 1>, peak = "20*N + 100", seconds = 2.000000e+00 : f64} : (!fsdp.whole, !fsdp.shard) -> ()
      %8 = "fsdp.reduce_scatter"(%1) {behind = 1 : i64} : (!fsdp.shard) -> !fsdp.reducing
      "fsdp.wait"(%8) : (!fsdp.reducing) -> ()
      %9 = "fsdp.all_gather"(%0) {keep = true} : (!fsdp.shard) -> !fsdp.gathering
      %10 = "fsdp.wait"(%9) : (!fsdp.gathering) -> !fsdp.whole
      "fsdp.backward"(%10, %0) {layer = "a", operandSegmentSizes = array<i32: 1, 1>, peak = "10*N + 100", seconds = 2.000000e+00 : f64} : (!fsdp.whole, !fsdp.shard) -> ()
      %11 = "fsdp.reduce_scatter"(%0) : (!fsdp.shard) -> !fsdp.reducing
      "fsdp.wait"(%11) : (!fsdp.reducing) -> ()
    }
    "fsdp.update"(%0, %1) : (!fsdp.shard, !fsdp.shard) -> ()
    return
  }
}
// -----
// The least budget leaves no room to keep a.
// RUN: --insert-all-gathers --insert-reduce-scatters --plan
module attributes {fsdp.costs = {budget = 400 : i64, elements = 10 : i64, gather_seconds_per_byte = 8.000000e-03 : f64, reduce_seconds_per_byte = 8.000000e-03 : f64}, fsdp.forecast = {activations = 300 : i64, budget = 400 : i64, compute_seconds = "6.0*M", parts = {activations = 300 : i64, "communication buffers" = 0 : i64, "gathered weights" = 100 : i64, gradients = 0 : i64, "optimizer state" = 0 : i64, other = 0 : i64, shards = 0 : i64, "whole gradients" = 0 : i64}, peak = 400 : i64, seconds = "0.0 + 9.200040000000001*M", wire = "0 + 500*M"}, fsdp.pending = ["place-reshards", "insert-all-reduces", "insert-recomputes", "assign-streams"], fsdp.version = 3 : i64} {
  func.func @step(%arg0: index) {
    %c0 = arith.constant 0 : index
    %c1 = arith.constant 1 : index
    %0 = "fsdp.weight"() {bytes = 100 : i64, decision = "gather again", fqn = "a", reason = "needs 100 B more, with 0 B spare"} : () -> !fsdp.shard
    %1 = "fsdp.weight"() {bytes = 100 : i64, decision = "keep for backward", fqn = "b", reason = "saves 800 ms of link time"} : () -> !fsdp.shard
    scf.for %arg1 = %c0 to %arg0 step %c1 {
      "fsdp.microbatch"(%arg1) : (index) -> ()
      %2 = "fsdp.all_gather"(%0) : (!fsdp.shard) -> !fsdp.gathering
      %3 = "fsdp.wait"(%2) : (!fsdp.gathering) -> !fsdp.whole
      "fsdp.forward"(%3) {layer = "a", live = "10*N", peak = "10*N", seconds = 1.000000e+00 : f64} : (!fsdp.whole) -> ()
      %4 = "fsdp.all_gather"(%1) {ahead = 1 : i64} : (!fsdp.shard) -> !fsdp.gathering
      %5 = "fsdp.wait"(%4) : (!fsdp.gathering) -> !fsdp.whole
      "fsdp.forward"(%5) {layer = "b", live = "20*N", peak = "20*N", seconds = 1.000000e+00 : f64} : (!fsdp.whole) -> ()
      "fsdp.loss"() {live = "20*N", peak = "20*N"} : () -> ()
      %6 = "fsdp.all_gather"(%1) {keep = true} : (!fsdp.shard) -> !fsdp.gathering
      %7 = "fsdp.wait"(%6) : (!fsdp.gathering) -> !fsdp.whole
      "fsdp.backward"(%7, %1) {layer = "b", live = "10*N", operandSegmentSizes = array<i32: 1, 1>, peak = "20*N + 100", seconds = 2.000000e+00 : f64} : (!fsdp.whole, !fsdp.shard) -> ()
      %8 = "fsdp.reduce_scatter"(%1) : (!fsdp.shard) -> !fsdp.reducing
      "fsdp.wait"(%8) : (!fsdp.reducing) -> ()
      %9 = "fsdp.all_gather"(%0) {urgent = true} : (!fsdp.shard) -> !fsdp.gathering
      %10 = "fsdp.wait"(%9) : (!fsdp.gathering) -> !fsdp.whole
      "fsdp.backward"(%10, %0) {layer = "a", operandSegmentSizes = array<i32: 1, 1>, peak = "10*N + 100", seconds = 2.000000e+00 : f64} : (!fsdp.whole, !fsdp.shard) -> ()
      %11 = "fsdp.reduce_scatter"(%0) : (!fsdp.shard) -> !fsdp.reducing
      "fsdp.wait"(%11) : (!fsdp.reducing) -> ()
    }
    "fsdp.update"(%0, %1) : (!fsdp.shard, !fsdp.shard) -> ()
    return
  }
}
// -----
// Only a's gather is exposed, so only a is rounded, and not its norm.
// RUN: --bucket --insert-all-gathers --insert-reduce-scatters --plan
module attributes {fsdp.costs = {gather_seconds_per_byte = 8.000000e-03 : f64, reduce_seconds_per_byte = 1.000000e-03 : f64}, fsdp.forecast = {activations = 0 : i64, budget = 4611686018427387904 : i64, compute_seconds = "12.0*M", parts = {activations = 0 : i64, "communication buffers" = 0 : i64, "gathered weights" = 0 : i64, gradients = 0 : i64, "optimizer state" = 0 : i64, other = 0 : i64, shards = 0 : i64, "whole gradients" = 306 : i64}, peak = 306 : i64, seconds = "0.0 + 12.444039999999998*M", wire = "0 + 334*M"}, fsdp.pending = ["place-reshards", "insert-all-reduces", "insert-recomputes", "assign-streams"], fsdp.version = 3 : i64} {
  func.func @step(%arg0: index) {
    %c0 = arith.constant 0 : index
    %c1 = arith.constant 1 : index
    %0 = "fsdp.weight"() {bytes = 100 : i64, code_buffer = 39 : i64, code_bytes = 26 : i64, code_seconds = 1.000000e-01 : f64, fqn = "a", gather_dtype = "int8", rounded = true} : () -> !fsdp.shard
    %1 = "fsdp.weight"() {bytes = 4 : i64, fqn = "a.norm"} : () -> !fsdp.shard
    %2 = "fsdp.weight"() {bytes = 100 : i64, code_buffer = 39 : i64, code_bytes = 26 : i64, code_seconds = 1.000000e-01 : f64, fqn = "b", gather_dtype = "int8"} : () -> !fsdp.shard
    %3 = "fsdp.bucket"(%0) {decision = "keep for backward, in int8", label = "a", reason = "saves 308 ms of link time; int8 takes 492.0 ms off each gather"} : (!fsdp.shard) -> !fsdp.shard
    %4 = "fsdp.bucket"(%1) {decision = "keep for backward", label = "a.norm", reason = "saves 32 ms of link time"} : (!fsdp.shard) -> !fsdp.shard
    %5 = "fsdp.bucket"(%2) {decision = "keep for backward", label = "b", reason = "saves 800 ms of link time; int8 would gain under 1%"} : (!fsdp.shard) -> !fsdp.shard
    scf.for %arg1 = %c0 to %arg0 step %c1 {
      "fsdp.microbatch"(%arg1) : (index) -> ()
      %6 = "fsdp.all_gather"(%3) : (!fsdp.shard) -> !fsdp.gathering
      %7 = "fsdp.all_gather"(%4) : (!fsdp.shard) -> !fsdp.gathering
      %8 = "fsdp.wait"(%6) : (!fsdp.gathering) -> !fsdp.whole
      %9 = "fsdp.wait"(%7) : (!fsdp.gathering) -> !fsdp.whole
      "fsdp.forward"(%8, %9) {layer = "a", seconds = 2.000000e+00 : f64} : (!fsdp.whole, !fsdp.whole) -> ()
      %10 = "fsdp.all_gather"(%5) {ahead = 1 : i64} : (!fsdp.shard) -> !fsdp.gathering
      %11 = "fsdp.wait"(%10) : (!fsdp.gathering) -> !fsdp.whole
      "fsdp.forward"(%11) {layer = "b", seconds = 2.000000e+00 : f64} : (!fsdp.whole) -> ()
      "fsdp.loss"() : () -> ()
      %12 = "fsdp.all_gather"(%5) {keep = true} : (!fsdp.shard) -> !fsdp.gathering
      %13 = "fsdp.wait"(%12) : (!fsdp.gathering) -> !fsdp.whole
      "fsdp.backward"(%13, %5) {layer = "b", operandSegmentSizes = array<i32: 1, 1>, seconds = 4.000000e+00 : f64} : (!fsdp.whole, !fsdp.shard) -> ()
      %14 = "fsdp.reduce_scatter"(%5) {behind = 1 : i64} : (!fsdp.shard) -> !fsdp.reducing
      "fsdp.wait"(%14) : (!fsdp.reducing) -> ()
      %15 = "fsdp.all_gather"(%3) {keep = true} : (!fsdp.shard) -> !fsdp.gathering
      %16 = "fsdp.all_gather"(%4) {keep = true} : (!fsdp.shard) -> !fsdp.gathering
      %17 = "fsdp.wait"(%15) : (!fsdp.gathering) -> !fsdp.whole
      %18 = "fsdp.wait"(%16) : (!fsdp.gathering) -> !fsdp.whole
      "fsdp.backward"(%17, %18, %3, %4) {layer = "a", operandSegmentSizes = array<i32: 2, 2>, seconds = 4.000000e+00 : f64} : (!fsdp.whole, !fsdp.whole, !fsdp.shard, !fsdp.shard) -> ()
      %19 = "fsdp.reduce_scatter"(%3) : (!fsdp.shard) -> !fsdp.reducing
      %20 = "fsdp.reduce_scatter"(%4) : (!fsdp.shard) -> !fsdp.reducing
      "fsdp.wait"(%19) : (!fsdp.reducing) -> ()
      "fsdp.wait"(%20) : (!fsdp.reducing) -> ()
    }
    "fsdp.update"(%0, %1, %2) : (!fsdp.shard, !fsdp.shard, !fsdp.shard) -> ()
    return
  }
}

// One bucket for each layer.
// RUN: --bucket
module attributes {fsdp.costs = {gather_latency = 1.000000e+01 : f64, gather_seconds_per_byte = 1.000000e+00 : f64}, fsdp.pending = ["insert-all-gathers", "insert-reduce-scatters", "place-reshards", "insert-all-reduces", "insert-recomputes", "assign-streams"], fsdp.version = 3 : i64} {
  func.func @step(%arg0: index) {
    %c0 = arith.constant 0 : index
    %c1 = arith.constant 1 : index
    %0 = "fsdp.weight"() {bytes = 100 : i64, fqn = "a"} : () -> !fsdp.shard
    %1 = "fsdp.weight"() {bytes = 100 : i64, fqn = "b"} : () -> !fsdp.shard
    %2 = "fsdp.weight"() {bytes = 100 : i64, fqn = "c"} : () -> !fsdp.shard
    %3 = "fsdp.weight"() {bytes = 100 : i64, fqn = "d"} : () -> !fsdp.shard
    %4 = "fsdp.bucket"(%0, %1) {label = "a to b"} : (!fsdp.shard, !fsdp.shard) -> !fsdp.shard
    %5 = "fsdp.bucket"(%2, %3) {label = "c to d"} : (!fsdp.shard, !fsdp.shard) -> !fsdp.shard
    scf.for %arg1 = %c0 to %arg0 step %c1 {
      "fsdp.microbatch"(%arg1) : (index) -> ()
      "fsdp.forward"(%4) {layer = "x"} : (!fsdp.shard) -> ()
      "fsdp.forward"(%5) {layer = "y"} : (!fsdp.shard) -> ()
    }
    return
  }
}
// -----
// One bucket for each dtype.
// RUN: --bucket
module attributes {fsdp.pending = ["insert-all-gathers", "insert-reduce-scatters", "place-reshards", "insert-all-reduces", "insert-recomputes", "assign-streams"], fsdp.version = 3 : i64} {
  func.func @step(%arg0: index) {
    %c0 = arith.constant 0 : index
    %c1 = arith.constant 1 : index
    %0 = "fsdp.weight"() {bytes = 100 : i64, fqn = "a"} : () -> !fsdp.shard
    %1 = "fsdp.weight"() {bytes = 100 : i64, dtype = "bf16", fqn = "b"} : () -> !fsdp.shard
    %2 = "fsdp.weight"() {bytes = 100 : i64, fqn = "c"} : () -> !fsdp.shard
    %3 = "fsdp.bucket"(%0, %2) {label = "a to c"} : (!fsdp.shard, !fsdp.shard) -> !fsdp.shard
    %4 = "fsdp.bucket"(%1) {label = "b"} : (!fsdp.shard) -> !fsdp.shard
    scf.for %arg1 = %c0 to %arg0 step %c1 {
      "fsdp.microbatch"(%arg1) : (index) -> ()
      "fsdp.forward"(%3, %4) {layer = "x"} : (!fsdp.shard, !fsdp.shard) -> ()
    }
    return
  }
}
// -----
// A tied weight travels alone.
// RUN: --bucket
module attributes {fsdp.costs = {gather_latency = 1.000000e+01 : f64, gather_seconds_per_byte = 1.000000e+00 : f64}, fsdp.pending = ["insert-all-gathers", "insert-reduce-scatters", "place-reshards", "insert-all-reduces", "insert-recomputes", "assign-streams"], fsdp.version = 3 : i64} {
  func.func @step(%arg0: index) {
    %c0 = arith.constant 0 : index
    %c1 = arith.constant 1 : index
    %0 = "fsdp.weight"() {bytes = 100 : i64, fqn = "a"} : () -> !fsdp.shard
    %1 = "fsdp.weight"() {bytes = 100 : i64, fqn = "b"} : () -> !fsdp.shard
    %2 = "fsdp.weight"() {bytes = 100 : i64, fqn = "c"} : () -> !fsdp.shard
    %3 = "fsdp.bucket"(%0) {label = "a"} : (!fsdp.shard) -> !fsdp.shard
    %4 = "fsdp.bucket"(%1) {label = "b"} : (!fsdp.shard) -> !fsdp.shard
    %5 = "fsdp.bucket"(%2) {label = "c"} : (!fsdp.shard) -> !fsdp.shard
    scf.for %arg1 = %c0 to %arg0 step %c1 {
      "fsdp.microbatch"(%arg1) : (index) -> ()
      "fsdp.forward"(%3, %4) {layer = "x"} : (!fsdp.shard, !fsdp.shard) -> ()
      "fsdp.forward"(%3, %5) {layer = "y"} : (!fsdp.shard, !fsdp.shard) -> ()
    }
    return
  }
}
// -----
// A table that backward never reads travels alone.
// RUN: --bucket
module attributes {fsdp.costs = {gather_latency = 1.000000e+01 : f64, gather_seconds_per_byte = 1.000000e+00 : f64}, fsdp.pending = ["insert-all-gathers", "insert-reduce-scatters", "place-reshards", "insert-all-reduces", "insert-recomputes", "assign-streams"], fsdp.version = 3 : i64} {
  func.func @step(%arg0: index) {
    %c0 = arith.constant 0 : index
    %c1 = arith.constant 1 : index
    %0 = "fsdp.weight"() {bytes = 100 : i64, fqn = "a"} : () -> !fsdp.shard
    %1 = "fsdp.weight"() {bytes = 100 : i64, fqn = "b"} : () -> !fsdp.shard
    %2 = "fsdp.bucket"(%0) {label = "a"} : (!fsdp.shard) -> !fsdp.shard
    %3 = "fsdp.bucket"(%1) {label = "b"} : (!fsdp.shard) -> !fsdp.shard
    scf.for %arg1 = %c0 to %arg0 step %c1 {
      "fsdp.microbatch"(%arg1) : (index) -> ()
      "fsdp.forward"(%2, %3) {layer = "x"} : (!fsdp.shard, !fsdp.shard) -> ()
      "fsdp.backward"(%3, %2, %3) {layer = "x", operandSegmentSizes = array<i32: 1, 2>} : (!fsdp.shard, !fsdp.shard, !fsdp.shard) -> ()
    }
    "fsdp.update"(%0, %1) : (!fsdp.shard, !fsdp.shard) -> ()
    return
  }
}
// -----
// A bucket that takes less time than a latency joins its neighbour.
// RUN: --bucket
module attributes {fsdp.costs = {gather_latency = 1.000000e+01 : f64, gather_seconds_per_byte = 1.000000e+00 : f64}, fsdp.pending = ["insert-all-gathers", "insert-reduce-scatters", "place-reshards", "insert-all-reduces", "insert-recomputes", "assign-streams"], fsdp.version = 3 : i64} {
  func.func @step(%arg0: index) {
    %c0 = arith.constant 0 : index
    %c1 = arith.constant 1 : index
    %0 = "fsdp.weight"() {bytes = 100 : i64, fqn = "a"} : () -> !fsdp.shard
    %1 = "fsdp.weight"() {bytes = 2 : i64, fqn = "b"} : () -> !fsdp.shard
    %2 = "fsdp.weight"() {bytes = 100 : i64, fqn = "c"} : () -> !fsdp.shard
    %3 = "fsdp.bucket"(%0, %1) {label = "a to b"} : (!fsdp.shard, !fsdp.shard) -> !fsdp.shard
    %4 = "fsdp.bucket"(%2) {label = "c"} : (!fsdp.shard) -> !fsdp.shard
    scf.for %arg1 = %c0 to %arg0 step %c1 {
      "fsdp.microbatch"(%arg1) : (index) -> ()
      "fsdp.forward"(%3) {layer = "x"} : (!fsdp.shard) -> ()
      "fsdp.forward"(%3) {layer = "norm"} : (!fsdp.shard) -> ()
      "fsdp.forward"(%4) {layer = "y"} : (!fsdp.shard) -> ()
    }
    return
  }
}
// -----
// A long bucket is split.
// RUN: --bucket
module attributes {fsdp.costs = {gather_latency = 1.000000e+01 : f64, gather_seconds_per_byte = 1.000000e+00 : f64}, fsdp.pending = ["insert-all-gathers", "insert-reduce-scatters", "place-reshards", "insert-all-reduces", "insert-recomputes", "assign-streams"], fsdp.version = 3 : i64} {
  func.func @step(%arg0: index) {
    %c0 = arith.constant 0 : index
    %c1 = arith.constant 1 : index
    %0 = "fsdp.weight"() {bytes = 700 : i64, fqn = "a"} : () -> !fsdp.shard
    %1 = "fsdp.weight"() {bytes = 700 : i64, fqn = "b"} : () -> !fsdp.shard
    %2 = "fsdp.weight"() {bytes = 700 : i64, fqn = "c"} : () -> !fsdp.shard
    %3 = "fsdp.weight"() {bytes = 700 : i64, fqn = "d"} : () -> !fsdp.shard
    %4 = "fsdp.bucket"(%0, %1) {label = "a to b"} : (!fsdp.shard, !fsdp.shard) -> !fsdp.shard
    %5 = "fsdp.bucket"(%2, %3) {label = "c to d"} : (!fsdp.shard, !fsdp.shard) -> !fsdp.shard
    scf.for %arg1 = %c0 to %arg0 step %c1 {
      "fsdp.microbatch"(%arg1) : (index) -> ()
      "fsdp.forward"(%4, %5) {layer = "x"} : (!fsdp.shard, !fsdp.shard) -> ()
    }
    return
  }
}

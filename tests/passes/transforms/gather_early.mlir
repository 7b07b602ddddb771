// The optimizer hides one gather, and the others move up by one place.
// RUN: --gather-early
module attributes {fsdp.costs = {gather_seconds_per_byte = 1.0e-2, optimizer_seconds = 1.3}} {
  func.func @step(%m: index) {
    %c0 = arith.constant 0 : index
    %c1 = arith.constant 1 : index
    %sa = "fsdp.weight"() {fqn = "a", bytes = 100} : () -> !fsdp.shard
    %sb = "fsdp.weight"() {fqn = "b", bytes = 100} : () -> !fsdp.shard
    %sc = "fsdp.weight"() {fqn = "c", bytes = 100} : () -> !fsdp.shard
    scf.for %i = %c0 to %m step %c1 {
      "fsdp.microbatch"(%i) : (index) -> ()
      %pa = "fsdp.all_gather"(%sa) : (!fsdp.shard) -> !fsdp.gathering
      %pb = "fsdp.all_gather"(%sb) : (!fsdp.shard) -> !fsdp.gathering
      %wa = "fsdp.wait"(%pa) : (!fsdp.gathering) -> !fsdp.whole
      "fsdp.forward"(%wa) {seconds = 0.5, layer = "a"} : (!fsdp.whole) -> ()
      "fsdp.reshard"(%wa) : (!fsdp.whole) -> ()
      %pc = "fsdp.all_gather"(%sc) : (!fsdp.shard) -> !fsdp.gathering
      %wb = "fsdp.wait"(%pb) : (!fsdp.gathering) -> !fsdp.whole
      "fsdp.forward"(%wb) {seconds = 0.5, layer = "b"} : (!fsdp.whole) -> ()
      "fsdp.reshard"(%wb) : (!fsdp.whole) -> ()
      %wc = "fsdp.wait"(%pc) : (!fsdp.gathering) -> !fsdp.whole
      "fsdp.forward"(%wc) {seconds = 0.5, layer = "c"} : (!fsdp.whole) -> ()
      "fsdp.reshard"(%wc) : (!fsdp.whole) -> ()
      "fsdp.loss"() : () -> ()
      "fsdp.backward"(%sa, %sb, %sc) {seconds = 3.0, layer = "c", operandSegmentSizes = array<i32: 0, 3>} : (!fsdp.shard, !fsdp.shard, !fsdp.shard) -> ()
    }
    return
  }
}
// -----
// It could hide all three, but the forward hides the last.
// RUN: --gather-early
module attributes {fsdp.costs = {gather_seconds_per_byte = 1.0e-2, optimizer_seconds = 9.0}} {
  func.func @step(%m: index) {
    %c0 = arith.constant 0 : index
    %c1 = arith.constant 1 : index
    %sa = "fsdp.weight"() {fqn = "a", bytes = 100} : () -> !fsdp.shard
    %sb = "fsdp.weight"() {fqn = "b", bytes = 100} : () -> !fsdp.shard
    %sc = "fsdp.weight"() {fqn = "c", bytes = 100} : () -> !fsdp.shard
    scf.for %i = %c0 to %m step %c1 {
      "fsdp.microbatch"(%i) : (index) -> ()
      %pa = "fsdp.all_gather"(%sa) : (!fsdp.shard) -> !fsdp.gathering
      %pb = "fsdp.all_gather"(%sb) : (!fsdp.shard) -> !fsdp.gathering
      %wa = "fsdp.wait"(%pa) : (!fsdp.gathering) -> !fsdp.whole
      "fsdp.forward"(%wa) {seconds = 0.5, layer = "a"} : (!fsdp.whole) -> ()
      "fsdp.reshard"(%wa) : (!fsdp.whole) -> ()
      %pc = "fsdp.all_gather"(%sc) : (!fsdp.shard) -> !fsdp.gathering
      %wb = "fsdp.wait"(%pb) : (!fsdp.gathering) -> !fsdp.whole
      "fsdp.forward"(%wb) {seconds = 0.5, layer = "b"} : (!fsdp.whole) -> ()
      "fsdp.reshard"(%wb) : (!fsdp.whole) -> ()
      %wc = "fsdp.wait"(%pc) : (!fsdp.gathering) -> !fsdp.whole
      "fsdp.forward"(%wc) {seconds = 0.5, layer = "c"} : (!fsdp.whole) -> ()
      "fsdp.reshard"(%wc) : (!fsdp.whole) -> ()
      "fsdp.loss"() : () -> ()
      "fsdp.backward"(%sa, %sb, %sc) {seconds = 3.0, layer = "c", operandSegmentSizes = array<i32: 0, 3>} : (!fsdp.shard, !fsdp.shard, !fsdp.shard) -> ()
    }
    return
  }
}
// -----
// Only one bucket fits beside the optimizer's step.
// RUN: --gather-early
module attributes {fsdp.costs = {gather_seconds_per_byte = 1.0e-2, optimizer_seconds = 9.0, optimizer_step = 200, budget = 460}} {
  func.func @step(%m: index) {
    %c0 = arith.constant 0 : index
    %c1 = arith.constant 1 : index
    %sa = "fsdp.weight"() {fqn = "a", bytes = 100} : () -> !fsdp.shard
    %sb = "fsdp.weight"() {fqn = "b", bytes = 100} : () -> !fsdp.shard
    %sc = "fsdp.weight"() {fqn = "c", bytes = 100} : () -> !fsdp.shard
    scf.for %i = %c0 to %m step %c1 {
      "fsdp.microbatch"(%i) : (index) -> ()
      %pa = "fsdp.all_gather"(%sa) : (!fsdp.shard) -> !fsdp.gathering
      %pb = "fsdp.all_gather"(%sb) : (!fsdp.shard) -> !fsdp.gathering
      %wa = "fsdp.wait"(%pa) : (!fsdp.gathering) -> !fsdp.whole
      "fsdp.forward"(%wa) {seconds = 0.5, layer = "a"} : (!fsdp.whole) -> ()
      "fsdp.reshard"(%wa) : (!fsdp.whole) -> ()
      %pc = "fsdp.all_gather"(%sc) : (!fsdp.shard) -> !fsdp.gathering
      %wb = "fsdp.wait"(%pb) : (!fsdp.gathering) -> !fsdp.whole
      "fsdp.forward"(%wb) {seconds = 0.5, layer = "b"} : (!fsdp.whole) -> ()
      "fsdp.reshard"(%wb) : (!fsdp.whole) -> ()
      %wc = "fsdp.wait"(%pc) : (!fsdp.gathering) -> !fsdp.whole
      "fsdp.forward"(%wc) {seconds = 0.5, layer = "c"} : (!fsdp.whole) -> ()
      "fsdp.reshard"(%wc) : (!fsdp.whole) -> ()
      "fsdp.loss"() : () -> ()
      "fsdp.backward"(%sa, %sb, %sc) {seconds = 3.0, layer = "c", operandSegmentSizes = array<i32: 0, 3>} : (!fsdp.shard, !fsdp.shard, !fsdp.shard) -> ()
    }
    return
  }
}
// -----
// Nothing is held for speed under "min".
// RUN: --gather-early
module attributes {fsdp.costs = {gather_seconds_per_byte = 1.0e-2, optimizer_seconds = 9.0, goal = "min"}} {
  func.func @step(%m: index) {
    %c0 = arith.constant 0 : index
    %c1 = arith.constant 1 : index
    %sa = "fsdp.weight"() {fqn = "a", bytes = 100} : () -> !fsdp.shard
    %sb = "fsdp.weight"() {fqn = "b", bytes = 100} : () -> !fsdp.shard
    %sc = "fsdp.weight"() {fqn = "c", bytes = 100} : () -> !fsdp.shard
    scf.for %i = %c0 to %m step %c1 {
      "fsdp.microbatch"(%i) : (index) -> ()
      %pa = "fsdp.all_gather"(%sa) : (!fsdp.shard) -> !fsdp.gathering
      %pb = "fsdp.all_gather"(%sb) : (!fsdp.shard) -> !fsdp.gathering
      %wa = "fsdp.wait"(%pa) : (!fsdp.gathering) -> !fsdp.whole
      "fsdp.forward"(%wa) {seconds = 0.5, layer = "a"} : (!fsdp.whole) -> ()
      "fsdp.reshard"(%wa) : (!fsdp.whole) -> ()
      %pc = "fsdp.all_gather"(%sc) : (!fsdp.shard) -> !fsdp.gathering
      %wb = "fsdp.wait"(%pb) : (!fsdp.gathering) -> !fsdp.whole
      "fsdp.forward"(%wb) {seconds = 0.5, layer = "b"} : (!fsdp.whole) -> ()
      "fsdp.reshard"(%wb) : (!fsdp.whole) -> ()
      %wc = "fsdp.wait"(%pc) : (!fsdp.gathering) -> !fsdp.whole
      "fsdp.forward"(%wc) {seconds = 0.5, layer = "c"} : (!fsdp.whole) -> ()
      "fsdp.reshard"(%wc) : (!fsdp.whole) -> ()
      "fsdp.loss"() : () -> ()
      "fsdp.backward"(%sa, %sb, %sc) {seconds = 3.0, layer = "c", operandSegmentSizes = array<i32: 0, 3>} : (!fsdp.shard, !fsdp.shard, !fsdp.shard) -> ()
    }
    return
  }
}

// RUN: mlirfuse-opt %s --mlir-print-op-generic --mlir-print-debuginfo | FileCheck %s --check-prefix=GENERIC
// RUN: mlirfuse-opt %s --cse --symbol-dce --mlir-print-ir-before-all --mlir-print-ir-after-all --mlir-timing -o %t 2>&1 | FileCheck %s --check-prefix=ALL

func.func @dead(%x: i32) {
  %unused = arith.muli %x, %x : i32
  return
}

// GENERIC: "arith.muli"(%arg0, %arg0)
// GENERIC: printing.mlir":5:13

// ALL: IR Dump Before cse
// ALL: arith.muli
// ALL: IR Dump After cse
// ALL-NOT: arith.muli
// ALL: IR Dump Before symbol-dce
// ALL: IR Dump After symbol-dce
// ALL: Execution time report
// ALL: %)  cse
// ALL-NEXT: %)  symbol-dce
// ALL-NEXT: %)  Total

"""mlirfuse-opt on awkward and on bad input. The .mlir files here have the ordinary uses."""

import codecs
import ctypes
import subprocess
import sys

import pytest
from torch_mlir import ir

from mlirfuse.errors import CompileError
from mlirfuse.passes.manager import upstream
from mlirfuse.tools.opt import main as opt
from mlirfuse.tools.opt.input import MAX_INPUT_BYTES, MAX_NESTING
from mlirfuse.tools.opt.isolation import isolated

GOOD = "// café\nfunc.func @f(%x: i32) -> i32 {\n  return %x : i32\n}\n"
BAD = "func.func @f() -> i32 {\n  return %x : i32\n}\n"
PRINTED = "module {\n  func.func @f(%arg0: i32) -> i32 {\n    return %arg0 : i32\n  }\n}\n"


@pytest.fixture
def run(tmp_path, monkeypatch, capfd):
    """Run the tool on `content`, saved as in.mlir. Gives its status, stdout and stderr."""
    monkeypatch.chdir(tmp_path)

    def run(content, *arguments):
        data = content.encode() if isinstance(content, str) else content
        (tmp_path / "in.mlir").write_bytes(data)
        return opt.run(["in.mlir", *arguments]), *capfd.readouterr()

    return run


def run_process(text, *python_flags):
    command = [sys.executable, *python_flags, "-m", "mlirfuse.tools.opt.main"]
    return subprocess.run(command, input=text, capture_output=True, text=True, check=False)


@pytest.mark.parametrize(
    "content",
    [
        GOOD.replace("\n", "\r\n").encode(),
        GOOD.replace("\n", "\r").encode(),
        codecs.BOM_UTF8 + GOOD.encode(),
        GOOD.encode("utf-16"),
        GOOD.encode("latin-1"),
    ],
    ids=["crlf", "cr", "bom", "utf-16", "latin-1"],
)
def test_files_from_other_systems(run, content):
    assert run(content) == (0, PRINTED, "")


def test_bad_ir_gets_one_located_message(run):
    message = "in.mlir:2:10: error: use of undeclared SSA value name\n  return %x : i32\n"
    assert run(BAD) == (1, "", message + "         ^\n")


def test_a_part_keeps_its_line_numbers_and_does_not_stop_the_others(run):
    status, out, err = run(f"{GOOD}// -----\r\n{BAD}// -----\n{GOOD}", "--split-input-file")
    assert (status, out) == (1, f"{PRINTED}// -----\n// -----\n{PRINTED}")
    assert err.startswith("in.mlir:7:10: error:")


@pytest.mark.parametrize(
    ("content", "arguments", "message"),
    [
        (BAD, [], "in.mlir:2:10: error: use of undeclared"),
        (GOOD, ["--nope"], "unknown option or pass '--nope'"),
        (GOOD, ["--cse=x=1"], "'cse' has no option 'x'"),
        (GOOD, ["--canonicalize=max-iterations=z"], "invalid option value"),
        (GOOD, ["--pass-pipeline=cse,nope"], "--pass-pipeline:1:5: unknown pass"),
        (GOOD, ["--pass-pipeline=cse", "--cse"], "passes cannot follow --pass-pipeline"),
        (GOOD, ["--pass-pipeline=func.func(symbol-dce)"], "in.mlir:2:1: error: 'func.func' op"),
        (GOOD, ["--emit=rust"], "invalid choice: 'rust'"),
        (GOOD, ["--mlir-print-ir-after=cse"], "no such pass is to run"),
        (GOOD, ["other.mlir"], "unrecognized arguments: other.mlir"),
        (BAD, ["--verify-diagnostics"], "2:10: error: unexpected error: use of undeclared"),
        ("// expected-error {{x}}", ["--verify-diagnostics"], 'error "x" was not produced'),
        (b"ML\xefR\x0dtruncated", [], "in.mlir: error:"),
        ("\x1b[32mmodule {}", [], "1:1: error: this is a terminal's colour code"),
        (b"\x7fELF\0\0", [], "neither text nor MLIR bytecode"),
        (b'module attributes {a.b = "caf\xe9"} {}', [], "1:30: error: this is not UTF-8"),
        ("module {" * 100_000, [], "1:1608: error: the input nests deeper than the limit of 200"),
    ],
    ids=lambda value: repr(value)[:30],
)
def test_a_failure_is_one_message_and_spares_the_output(run, tmp_path, content, arguments, message):
    (tmp_path / "out.mlir").write_text("precious")
    status, out, err = run(content, *arguments, "-o", "out.mlir")
    assert (status, out) == (1, "")
    assert message in err.splitlines()[0]
    assert err.count(": error: ") == 1
    assert (tmp_path / "out.mlir").read_text() == "precious"


def test_unreadable_input_and_unwritable_output(run, capfd):
    status, _, err = run(GOOD, "-o", "missing/out.mlir")
    assert (status, "cannot write 'missing/out.mlir'" in err) == (1, True)
    assert opt.run(["missing.mlir"]) == 1
    assert capfd.readouterr().err.startswith("missing.mlir: error: cannot read the input")


def test_the_output_may_be_the_input(run, tmp_path):
    assert run(GOOD, "-o", "in.mlir") == (0, "", "")
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("in.mlir", PRINTED)]


def test_the_size_limit(run):
    message = "in.mlir: error: the input is larger than the limit of 32 MiB\n"
    assert run(b" " * (MAX_INPUT_BYTES + 1)) == (1, "", message)


def test_only_real_brackets_count_towards_the_nesting_limit(run):
    sets = "".join(f"#s{i} = affine_set<(d0) : (d0 <= {i})>\n" for i in range(2 * MAX_NESTING))
    quoted = "(" * 2 * MAX_NESTING
    deepest = "module {" * MAX_NESTING + "}" * MAX_NESTING
    status, _, err = run(f'{sets}// {quoted}\nmodule attributes {{a.b = "{quoted}"}} {{}}{deepest}')
    assert (status, err) == (0, "")


def test_printing_after_one_pass(run):
    _, _, err = run(GOOD, "--cse", "--canonicalize", "--mlir-print-ir-after=cse")
    assert err == f"// -----// IR Dump After cse //----- //\n{PRINTED}\n"


def test_printing_only_after_a_change(run):
    with_dead_code = GOOD.replace("  return", "  %0 = arith.muli %x, %x : i32\n  return")
    flags = ["--mlir-print-ir-after-all", "--mlir-print-ir-after-change"]
    _, _, err = run(with_dead_code, "--symbol-dce", "--cse", "--canonicalize", *flags)
    assert err == f"// -----// IR Dump After cse //----- //\n{PRINTED}\n"


def test_the_listing_has_the_pipelines(run):
    status, out, _ = run("", "--list-passes")
    assert (status, "--lower-gpu " in out) == (0, True)


def test_a_bug_in_a_pass_has_no_traceback_unless_asked(run, monkeypatch):
    monkeypatch.setattr(upstream, "located_errors", lambda: {}["oops"])
    status, _, err = run(GOOD, "--cse")
    assert status == 1
    assert err.startswith("mlirfuse-opt: error: internal error in the pass cse: KeyError('oops')")
    with pytest.raises(KeyError):
        run(GOOD, "--cse", "--traceback")


def test_a_stack_overflow_in_mlir_is_a_message():
    negations = "- " * 1_000_000  # deep without a bracket
    result = run_process(f"module attributes {{a.b = affine_map<(d0) -> ({negations}d0)>}} {{}}")
    assert result.returncode == 1
    assert result.stderr.startswith("mlirfuse-opt: error: MLIR or LLVM crashed on this input")


def lowered_for(target, body):
    function = f"llvm.func @f(%p: !llvm.ptr) {{ {body} llvm.return }}"
    inner = f"gpu.module @m {{ {function} }}" if target.startswith("sm") else function
    return f'module attributes {{fuse.target = "{target}"}} {{ {inner} }}'


@pytest.mark.parametrize(
    ("target", "body", "reason"),
    [
        ("sm_80", "nvvm.cluster.wait", "Cannot select: intrinsic %llvm.nvvm.barrier.cluster"),
        ("cpu", "nvvm.cluster.wait", "Cannot select"),
        ("cpu", 'llvm.call_intrinsic "llvm.nope"() : () -> ()', "llvm.nope"),
        ("cpu", 'llvm.inline_asm has_side_effects "nonsense", "" : () -> ()', "nonsense"),
    ],
)
def test_what_llvm_refuses_is_an_error_that_names_the_target(run, target, body, reason):
    status, out, err = run(lowered_for(target, body), "--emit=asm")
    assert (status, out) == (1, "")
    assert err.startswith(f"in.mlir:1:1: error: LLVM cannot compile for '{target}:")
    assert reason in err


def test_a_child_that_exits_runs_no_destructor():
    """One may wait for a thread that the fork has lost, as the profiler's does."""
    libc = ctypes.CDLL(None)

    def with_a_fatal_destructor():
        libc.on_exit(libc.abort, None)
        return isolated(lambda: libc.exit(3))

    with ir.Context(), pytest.raises(CompileError, match="exit status 3"):
        isolated(with_a_fatal_destructor)


@pytest.mark.parametrize("target", ["sm_75", "sm_90a", "sm_90:sms=0", "\\FF"])
def test_a_bad_target_attribute(run, target):
    status, _, err = run(lowered_for(target, ""), "--emit=asm")
    assert status == 1
    assert "unknown target" in err or "the target's sms" in err


def test_start_up_loads_neither_torch_nor_llvmlite():
    result = run_process(GOOD, "-X", "importtime")
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert result.stdout == PRINTED
    assert imported & {"torch", "llvmlite", "sympy", "torch_mlir.ir"} == {"torch_mlir.ir"}

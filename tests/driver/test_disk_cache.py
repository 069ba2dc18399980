import os
import signal
import stat
import subprocess
import sys

import pytest

from mlirfuse import resources
from mlirfuse.backends.nvidia import libdevice
from mlirfuse.driver.cache import disk as disk_cache
from mlirfuse.driver.cache import fingerprint
from mlirfuse.driver.cache.disk import DiskCache
from mlirfuse.errors import OptionError

KB = 1 << 10
NOBODY = 65534


@pytest.fixture
def cache(tmp_path):
    return DiskCache(tmp_path / "cache", max_bytes=400 * KB)


def start(cache, code):
    """Run `code` in another process, on the same cache."""
    prelude = (
        "import os, pathlib, resource, signal\n"
        "from mlirfuse.driver.cache.disk import DiskCache\n"
        f"cache = DiskCache(pathlib.Path({str(cache.folder)!r}), {cache.max_bytes})\n"
    )
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen([sys.executable, "-B", "-c", prelude + code], **pipes)


def finish(process):
    out, err = process.communicate()
    return process.returncode, out.strip(), err


def stored_bytes(cache):
    return sum(path.stat().st_size for path in cache.folder.iterdir())


def test_what_is_put_comes_back_and_is_private(cache):
    assert cache.get("a") is None
    cache.put("a", b"old")
    cache.put("a", b"new")
    cache.put("../empty", b"")
    assert (cache.get("a"), cache.get("../empty"), cache.get("b")) == (b"new", b"", None)
    modes = {stat.S_IMODE(path.stat().st_mode) for path in cache.folder.iterdir()}
    assert (stat.S_IMODE(cache.folder.stat().st_mode), modes) == (0o700, {0o600})


def test_keys_tell_parts_apart_and_agree_between_processes(cache):
    assert len({cache.key("ab", "c"), cache.key("a", "bc"), cache.key("abc")}) == 3
    assert finish(start(cache, "print(cache.key('abc'))"))[1] == cache.key("abc")


@pytest.mark.parametrize("changed", ["a.py", "a.mlir", "a.pipeline", "version", "libdevice"])
def test_the_fingerprint_follows_the_compiler(tmp_path, monkeypatch, changed):
    monkeypatch.setattr("mlirfuse.__file__", str(tmp_path / "__init__.py"))
    monkeypatch.setattr(resources, "folder", lambda name: tmp_path)
    monkeypatch.setattr("importlib.metadata.version", lambda _: (tmp_path / "version").read_text())
    monkeypatch.setattr(libdevice, "bitcode", (tmp_path / "libdevice").read_bytes)
    (tmp_path / "version").write_text("1")
    (tmp_path / "libdevice").write_text("1")
    (tmp_path / changed).write_text("1")
    before = fingerprint.compiler_fingerprint.__wrapped__()
    (tmp_path / changed).write_text("2")
    assert fingerprint.compiler_fingerprint.__wrapped__() != before


def test_the_fingerprint_needs_no_libdevice(monkeypatch):
    monkeypatch.setitem(sys.modules, "cuda.pathfinder", None)
    libdevice.bitcode.cache_clear()
    assert len(fingerprint.compiler_fingerprint.__wrapped__()) == 64


def test_the_environment_is_read_at_each_call(tmp_path, monkeypatch):
    monkeypatch.delenv("MLIRFUSE_CACHE_DIR", raising=False)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert DiskCache.default().folder == tmp_path / "mlirfuse"
    monkeypatch.setenv("MLIRFUSE_CACHE_DIR", str(tmp_path / "mine"))
    monkeypatch.setenv("MLIRFUSE_CACHE_SIZE_MB", "0.5")
    assert DiskCache.default() == DiskCache(tmp_path / "mine", 512 * KB)


@pytest.mark.parametrize("size", ["1GB", "-1", "nan", "inf"])
def test_a_bad_size_is_named(monkeypatch, size):
    monkeypatch.setenv("MLIRFUSE_CACHE_SIZE_MB", size)
    with pytest.raises(OptionError, match="MLIRFUSE_CACHE_SIZE_MB must be a number"):
        DiskCache.default()


def test_a_size_of_zero_turns_the_cache_off(cache):
    cache.put("a", b"1")
    off = DiskCache(cache.folder, 0)
    off.put("b", b"2")
    assert (off.get("a"), cache.get("a"), cache.get("b")) == (None, b"1", None)


@pytest.mark.parametrize(
    "damage",
    [lambda d: b"", lambda d: d[:-1], lambda d: d[:-1] + b"?", lambda d: bytes(len(d))],
    ids=["empty", "cut", "changed", "zeroed"],
)
def test_a_damaged_entry_is_a_miss_until_it_is_put_again(cache, damage):
    cache.put("a", b"kernel")
    (entry,) = cache.folder.glob("*.entry")
    entry.write_bytes(damage(entry.read_bytes()))
    assert cache.get("a") is None
    cache.put("a", b"kernel")
    assert cache.get("a") == b"kernel"


def test_an_entry_under_the_wrong_name_is_a_miss(cache):
    cache.put("a", b"1")
    cache.put("b", b"2")
    first, second = cache.folder.glob("*.entry")
    first.replace(second)
    assert (cache.get("a"), cache.get("b")) == (None, None)


@pytest.mark.parametrize("mode", [0o770, 0o707])
def test_a_folder_that_others_can_write_is_not_used(cache, caplog, mode):
    cache.put("a", b"1")
    cache.folder.chmod(mode)
    assert cache.get("a") is None
    cache.put("b", b"2")
    cache.put("c", b"3")
    assert len(list(cache.folder.glob("*.entry"))) == 1
    assert caplog.text.count("other users can write to it") == 1


def test_another_users_folder_is_not_used(cache, monkeypatch):
    cache.put("a", b"1")
    monkeypatch.setattr(os, "geteuid", lambda: cache.folder.stat().st_uid + 1)
    assert cache.get("a") is None


def test_a_file_in_place_of_the_folder(cache, caplog):
    cache.folder.write_text("mine")
    cache.put("a", b"1")
    assert (cache.get("a"), cache.folder.read_text()) == (None, "mine")
    assert "not caching kernels" in caplog.text


def test_eviction_spares_what_is_in_use_and_what_is_not_ours(cache):
    cache.put("hot", b"1")
    cache.put("cold", b"2")
    (cache.folder / "notes.txt").write_text("mine")
    for path in cache.folder.iterdir():
        os.utime(path, (0, 0))
    for number in range(40):
        for path in cache.folder.glob("*.entry"):  # age them, as the clock's ticks are coarse
            os.utime(path, (0, path.stat().st_mtime - 1))
        assert cache.get("hot") == b"1"
        cache.put(str(number), bytes(30 * KB))
        assert stored_bytes(cache) <= cache.max_bytes
    assert (cache.get("cold"), cache.get("0"), cache.get("39")) == (None, None, bytes(30 * KB))
    assert (cache.folder / "notes.txt").exists()


def test_an_entry_too_large_to_keep_evicts_nothing(cache):
    cache.put("small", b"1")
    cache.put("huge", bytes(cache.max_bytes))
    assert (cache.get("small"), cache.get("huge")) == (b"1", None)


def test_few_puts_scan_the_folder(cache, monkeypatch):
    scans, evict = [], disk_cache._evict
    monkeypatch.setattr(disk_cache, "_evict", lambda *args: scans.append(1) or evict(*args))
    for number in range(300):
        cache.put(str(number), b"x")
    assert 0 < len(scans) <= 15


def test_concurrent_processes_never_see_a_torn_entry(cache):
    code = """
hits = 0
for step in range(300):
    key = step % 20
    cache.put(str(key), bytes([key, os.getpid() % 256]) * 15000)
    for other in (key, (key + 7) % 20):
        if data := cache.get(str(other)):
            assert data == bytes([other, data[1]]) * 15000
            hits += 1
print(hits > 0)
"""
    processes = [start(cache, code) for _ in range(3)]
    assert [finish(process) for process in processes] == [(0, "True", "")] * 3
    assert not list(cache.folder.glob("*.partial"))


# The kernel refuses to grow a file past this limit, for root too, as a full disk does.
FILL_DISK = "resource.setrlimit(resource.RLIMIT_FSIZE, (10000, 10000))\n"


def test_a_full_disk(cache):
    cache.put("a", b"old")
    status, _, err = finish(start(cache, FILL_DISK + "cache.put('a', bytes(50000))"))
    assert (status, "not caching kernels" in err) == (0, True)
    assert (cache.get("a"), list(cache.folder.glob("*.partial"))) == (b"old", [])


def test_a_kill_while_writing(cache):
    cache.put("a", b"old")
    die_at_limit = (
        "resource.setrlimit(resource.RLIMIT_CORE, (0, 0))\n"
        "signal.signal(signal.SIGXFSZ, signal.SIG_DFL)\n"
    )
    status, _, _ = finish(start(cache, FILL_DISK + die_at_limit + "cache.put('a', bytes(50000))"))
    (remains,) = cache.folder.glob("*.partial")
    assert (status, remains.stat().st_size, cache.get("a")) == (-signal.SIGXFSZ, 10000, b"old")
    os.utime(remains, (0, 0))
    for number in range(20):
        cache.put(str(number), bytes(30 * KB))
    assert not remains.exists()


def test_a_read_only_cache_still_serves(cache):
    cache.put("a", b"1")
    is_root = os.geteuid() == 0  # root ignores modes, so the child then runs as another user
    for path in [*cache.folder.iterdir(), cache.folder]:
        path.chmod(0o500)
        if is_root:
            os.chown(path, NOBODY, NOBODY)
    code = f"""
os.chdir(cache.folder)
if {is_root}:
    os.setuid({NOBODY})
cache = DiskCache(pathlib.Path("."))
cache.put("b", b"2")
print(cache.get("a"), cache.get("b"))
"""
    status, out, err = finish(start(cache, code))
    cache.folder.chmod(0o700)
    assert (status, out, "Permission denied" in err) == (0, "b'1' None", True)

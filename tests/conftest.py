import os
import signal
import tempfile

# Tests run in parallel processes on tiny models, where more threads only wait for each other.
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ["OPENVINO_TELEMETRY_OPTOUT"] = "1"
_cache = tempfile.TemporaryDirectory()
os.environ["THINNER_CACHE"] = _cache.name
# A job in the background starts with Ctrl-C ignored, and some tests press it.
signal.signal(signal.SIGINT, signal.default_int_handler)

pytest_plugins = ["tests.backends.clocks"]

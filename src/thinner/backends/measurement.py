from thinner.backends.measure import Latency as Latency
from thinner.backends.measure import Measurement as Measurement
from thinner.backends.measure import Speedup as Speedup

from thinner.backends.measurement import latency_of as latency_of
from thinner.backends.measurement import measure as measure
from thinner.backends.measurement import size_of as size_of

from thinner.report.findings import *  # noqa: F403  MOVED

from thinner.report.result import *  # noqa: F403  MOVED

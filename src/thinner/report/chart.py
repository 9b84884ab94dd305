from thinner.report.page import *  # noqa: F403  MOVED

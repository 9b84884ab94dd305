"""Multi-task learning and adapters: tasks added one by one to a frozen backbone, or trained together."""

from thinner.multitask import cross_domain, cross_stitch, nettailor  # noqa: F401 (they register)
from thinner.multitask.adapters import decathlon
from thinner.multitask.clusters import cluster_tasks
from thinner.multitask.joint_training import Joint, train_jointly
from thinner.multitask.mtan import DynamicWeightAverage
from thinner.multitask.tasks import Tasks
from thinner.multitask.wrappers import Headed

__all__ = ["DynamicWeightAverage", "Headed", "Joint", "Tasks", "cluster_tasks", "decathlon", "train_jointly"]

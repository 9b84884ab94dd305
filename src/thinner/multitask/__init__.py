"""Multi-task learning and adapters: tasks added one by one to a frozen backbone, or trained together."""

# Importing these registers their methods.
from thinner.multitask import adapters, cross_domain, cross_stitch, nettailor  # noqa: F401
from thinner.multitask.clusters import cluster_tasks
from thinner.multitask.joint_training import Joint, train_jointly
from thinner.multitask.mtan import DynamicWeightAverage
from thinner.multitask.tasks import Tasks, decathlon
from thinner.multitask.wrappers import Headed

__all__ = ["DynamicWeightAverage", "Headed", "Joint", "Tasks", "cluster_tasks", "decathlon", "train_jointly"]

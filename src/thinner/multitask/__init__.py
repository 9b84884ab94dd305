"""Multi-task learning and adapters: tasks added one by one to a frozen backbone, or trained together."""

# Importing these registers their methods.
from thinner.multitask import adapters, cross_domain, cross_stitch, nettailor, piggyback, structure  # noqa: F401
from thinner.multitask.clusters import cluster_tasks
from thinner.multitask.dwa import DynamicWeightAverage
from thinner.multitask.joint import Joint
from thinner.multitask.joint_training import train_jointly
from thinner.multitask.score import decathlon
from thinner.multitask.tasks import Tasks
from thinner.multitask.wrappers import Headed

__all__ = ["DynamicWeightAverage", "Headed", "Joint", "Tasks", "cluster_tasks", "decathlon", "train_jointly"]

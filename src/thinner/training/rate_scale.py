from thinner.training.trainer import LearningRateScale as LearningRateScale

"""The built-in criteria. Each is a function `(group, evidence) -> scores`."""

from thinner.pruning.criteria.importance import apoz as apoz
from thinner.pruning.criteria.importance import entropy as entropy
from thinner.pruning.criteria.importance import fisher as fisher
from thinner.pruning.criteria.importance import fpgm as fpgm
from thinner.pruning.criteria.importance import l1_norm as l1_norm
from thinner.pruning.criteria.importance import obd as obd
from thinner.pruning.criteria.importance import obs as obs
from thinner.pruning.criteria.importance import oracle as oracle
from thinner.pruning.criteria.importance import random as random
from thinner.pruning.criteria.importance import skeleton as skeleton
from thinner.pruning.criteria.importance import snip as snip
from thinner.pruning.criteria.importance import taylor_act as taylor_act
from thinner.pruning.criteria.importance import taylor_weight as taylor_weight
from thinner.pruning.criteria.reconstruction import lasso_channel as lasso_channel
from thinner.pruning.criteria.reconstruction import nisp as nisp
from thinner.pruning.criteria.reconstruction import thinet as thinet

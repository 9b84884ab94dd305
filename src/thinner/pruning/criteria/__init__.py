"""The built-in criteria. Each is a function `(group, evidence) -> scores`."""

from thinner.pruning.criteria.activity import apoz as apoz
from thinner.pruning.criteria.activity import entropy as entropy
from thinner.pruning.criteria.curvature import obd as obd
from thinner.pruning.criteria.curvature import obs as obs
from thinner.pruning.criteria.data_free import fpgm as fpgm
from thinner.pruning.criteria.data_free import l1_norm as l1_norm
from thinner.pruning.criteria.data_free import random as random
from thinner.pruning.criteria.propagation import nisp as nisp
from thinner.pruning.criteria.reconstruction import lasso_channel as lasso_channel
from thinner.pruning.criteria.reconstruction import thinet as thinet
from thinner.pruning.criteria.sensitivity import fisher as fisher
from thinner.pruning.criteria.sensitivity import oracle as oracle
from thinner.pruning.criteria.sensitivity import skeleton as skeleton
from thinner.pruning.criteria.sensitivity import snip as snip
from thinner.pruning.criteria.sensitivity import taylor_act as taylor_act
from thinner.pruning.criteria.sensitivity import taylor_weight as taylor_weight

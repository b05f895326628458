from .conv_muon import ConvMuon as ConvMuon
from .distributed import DistributedOptimizer as DistributedOptimizer
from .larc import LARC as LARC
from .lazy_adam import LazyAdam as LazyAdam
from .novograd import NovoGrad as NovoGrad
from .schedules import PolynomialDecay as PolynomialDecay, WarmUp as WarmUp

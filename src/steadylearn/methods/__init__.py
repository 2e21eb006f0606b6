"""The built-in methods and add-ons, and the base classes and losses for writing others."""

from steadylearn.memory import Batch, Replay
from steadylearn.methods.addon import AddOn
from steadylearn.methods.base import Augmenting, Blend, Forward, Group, Method, Plan, Probe, Readout
from steadylearn.methods.ccl_dc import CCLDC
from steadylearn.methods.der import DERPlusPlus
from steadylearn.methods.dvc import DVC
from steadylearn.methods.er import ER
from steadylearn.methods.er_ace import ERACE
from steadylearn.methods.gsa import GSA
from steadylearn.methods.losses import cross_entropy, distillation
from steadylearn.methods.mir import MIR
from steadylearn.methods.mkd import MKD
from steadylearn.methods.mtd import MTD
from steadylearn.methods.ocm import OCM
from steadylearn.methods.onpro import OnPro
from steadylearn.methods.rar import RAR
from steadylearn.methods.registry import ADD_ONS, METHODS, make_method, parse_method_name
from steadylearn.methods.sdp import SDP
from steadylearn.methods.snapshot import SnapshotTeacher
from steadylearn.methods.steady import Steady

__all__ = [
    "ADD_ONS",
    "CCLDC",
    "DVC",
    "ER",
    "ERACE",
    "GSA",
    "METHODS",
    "MIR",
    "MKD",
    "MTD",
    "OCM",
    "RAR",
    "SDP",
    "AddOn",
    "Augmenting",
    "Batch",
    "Blend",
    "DERPlusPlus",
    "Forward",
    "Group",
    "Method",
    "OnPro",
    "Plan",
    "Probe",
    "Readout",
    "Replay",
    "SnapshotTeacher",
    "Steady",
    "cross_entropy",
    "distillation",
    "make_method",
    "parse_method_name",
]

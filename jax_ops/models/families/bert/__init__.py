"""The families that share the class `Bert`."""

from jax_ops.models.encoder import Encoder
from jax_ops.models.families.bert.distilbert import DISTILBERT
from jax_ops.models.families.bert.electra import ELECTRA
from jax_ops.models.families.bert.original import BERT
from jax_ops.models.families.bert.roberta import CAMEMBERT, ROBERTA, XLM_ROBERTA


class Bert(Encoder, families=(BERT, DISTILBERT, ROBERTA, XLM_ROBERTA, CAMEMBERT, ELECTRA)):
    """BERT, DistilBERT, RoBERTa, XLM-R, CamemBERT and ELECTRA: learned positions, and norms after the sums."""

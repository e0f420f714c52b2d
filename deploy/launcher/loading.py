"""What the servers need to know of a model, once its engine has loaded or failed to."""

import argparse
import logging

from deploy.errors import ServerError
from deploy.health import Health
from deploy.launcher.logs import log_prompts_of
from deploy.metrics import Metrics
from deploy.served_models import FailedModel, ServedModel
from engine import InferenceEngine
from engine.errors import describe

logger = logging.getLogger(__name__)


def served_model(engine: InferenceEngine, flags: argparse.Namespace) -> ServedModel:
    """Closes the engine and raises `ServerError`, if it cannot be served as the flags ask."""
    if engine.task != "generate" and flags.primary_format != "nemo":
        engine.close()
        raise ServerError(f"--primary_format cannot apply to {flags.hf_model_id_path}, which does not generate")
    health = Health(engine, flags.stall_timeout)
    model = ServedModel(flags.triton_model_name, flags.openai_names, engine, health, Metrics(engine, health))
    if flags.generation_config == "auto":
        from deploy.openai.defaults import checked_defaults  # slow to import

        try:
            model.sampling_defaults = checked_defaults(engine)
        except ValueError as error:
            engine.close()
            raise ServerError(str(error)) from error
    if flags.log_prompts:
        log_prompts_of(engine)
    return model


def failed_model(error: Exception, flags: argparse.Namespace) -> FailedModel:
    cause = str(error) if isinstance(error, ServerError) else describe(error)
    name, traceback = flags.triton_model_name, error if flags.debug_mode else None
    logger.error("The model %s could not be loaded: %s", name, cause, exc_info=traceback)
    return FailedModel(name, [*flags.openai_names, *(flags.lora_adapters or ())], cause)

"""The HTTP app, assembled from each protocol's routes."""

from functools import partial

from fastapi import FastAPI

from latentserve.cluster.api.access import KeyCheck
from latentserve.cluster.api.anthropic.routes import message_routes
from latentserve.cluster.api.assistants.routes import assistant_routes
from latentserve.cluster.api.assistants.states import abandon_run
from latentserve.cluster.api.assistants.turn import resume_run
from latentserve.cluster.api.batches.job import run_batch
from latentserve.cluster.api.batches.routes import batch_routes, file_routes
from latentserve.cluster.api.batches.states import abandon_batch
from latentserve.cluster.api.batches.window import Admission
from latentserve.cluster.api.chat.routes import chat_routes
from latentserve.cluster.api.lifetime import RequestLifetime
from latentserve.cluster.api.middleware.stack import Api
from latentserve.cluster.api.models import model_routes
from latentserve.cluster.api.native.routes import native_routes
from latentserve.cluster.api.native.training import training_routes
from latentserve.cluster.api.refusals import REFUSED, refuse
from latentserve.cluster.api.responses.routes import response_routes
from latentserve.cluster.api.responses.starting import resume_response
from latentserve.cluster.api.responses.states import abandon_response
from latentserve.cluster.api.stateful.chats import stored_chat_routes
from latentserve.cluster.ingress.models import Models
from latentserve.cluster.store.database import Store
from latentserve.cluster.store.tasks import TaskRunner


def create_api(models: Models) -> FastAPI:
    settings = models.settings
    admission = Admission(models)
    runner = TaskRunner(
        Store(settings),
        settings.heartbeat_timeout,
        abandon={"run": abandon_run, "response": abandon_response, "batch": abandon_batch},
        resume={
            "run": partial(resume_run, models),
            "response": partial(resume_response, models),
            "batch": partial(run_batch, admission),
        },
        can_generate=lambda: models.can_generate,
    )
    if settings.retention:
        runner.keep_for(settings.retention)

    api = Api(settings)
    api.state.models = models
    api.state.runner = runner
    api.state.dashboard_url = None
    api.add_middleware(RequestLifetime)
    if settings.has_keys:
        api.add_middleware(KeyCheck, api.keys)
    for kind in REFUSED:
        api.add_exception_handler(kind, refuse)

    api.include_router(chat_routes(models, runner.store))
    api.include_router(stored_chat_routes(models))
    api.include_router(message_routes(models))
    api.include_router(model_routes(models))
    api.include_router(native_routes(models))
    api.include_router(assistant_routes(models, runner))
    api.include_router(response_routes(models, runner))
    api.include_router(file_routes())
    api.include_router(batch_routes(admission, runner))
    if settings.training_api:
        api.include_router(training_routes(models))
    return api

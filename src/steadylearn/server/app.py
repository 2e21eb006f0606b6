"""The HTTP endpoints and the two pages."""

import logging
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from importlib.metadata import version
from pathlib import Path
from typing import Annotated, Any

from fastapi import APIRouter, Depends, FastAPI, File, Form, HTTPException, Request, UploadFile
from fastapi.exceptions import RequestValidationError
from fastapi.responses import FileResponse, HTMLResponse, JSONResponse
from fastapi.security import HTTPBearer
from fastapi.staticfiles import StaticFiles
from jinja2 import Template
from pydantic import StringConstraints

from steadylearn.errors import ConflictError, InputError
from steadylearn.server import schemas
from steadylearn.server.guards import AccessMiddleware, AccessPolicy
from steadylearn.server.service import LearnerService, UpdateError
from steadylearn.server.uploads import (
    MAX_FIELDS_PER_REQUEST,
    MAX_ID_LENGTH,
    MAX_IMAGE_PIXELS,
    MAX_IMAGES_PER_REQUEST,
    MAX_LABEL_LENGTH,
    MAX_REQUEST_BYTES,
    read_images,
)

_PACKAGE_DIRECTORY = Path(__file__).parent
_MAX_TOP_K = 100
_MAX_LABEL_ERRORS = 200
_DESCRIPTION = (
    "POST requests are multipart forms, in which an array is a repeated field. A request may have "
    f"{MAX_REQUEST_BYTES >> 20} MiB, {MAX_IMAGES_PER_REQUEST} images and {MAX_FIELDS_PER_REQUEST:,} text "
    f"fields; an image {MAX_IMAGE_PIXELS:,} pixels; a label {MAX_LABEL_LENGTH} characters, and an id "
    f"{MAX_ID_LENGTH:,}. A server with a token requires the header 'Authorization: Bearer TOKEN'."
)

_logger = logging.getLogger(__name__)
_ERROR_RESPONSES: dict[int | str, dict[str, Any]] = {"4XX": {"model": schemas.ErrorResponse}}
# The dependency only declares the token in the OpenAPI document. `AccessMiddleware` checks it.
_api = APIRouter(dependencies=[Depends(HTTPBearer(auto_error=False))], responses=_ERROR_RESPONSES)
_public = APIRouter()


async def _get_service(request: Request) -> LearnerService:
    service: LearnerService = request.app.state.service
    return service


_Service = Annotated[LearnerService, Depends(_get_service)]
_Label = Annotated[
    str,
    StringConstraints(strip_whitespace=True, min_length=1, max_length=MAX_LABEL_LENGTH, pattern=r"^\P{Cc}*$"),
]
_Id = Annotated[str, StringConstraints(min_length=1, max_length=MAX_ID_LENGTH)]
_Images = Annotated[list[UploadFile], File(description="Image files.")]
_Labels = Annotated[list[_Label], Form(description="One label for each example, or one for all.")]


def create_app(service: LearnerService, policy: AccessPolicy) -> FastAPI:
    """Return the ASGI application. It closes `service` on shutdown."""

    @asynccontextmanager
    async def close_on_shutdown(app: FastAPI) -> AsyncIterator[None]:
        yield
        await service.close()

    app = FastAPI(
        title="steadylearn",
        version=version("steadylearn"),
        description=_DESCRIPTION,
        docs_url=None,
        redoc_url=None,
        lifespan=close_on_shutdown,
        max_body_size=MAX_REQUEST_BYTES,
        form_limits={"max_files": MAX_IMAGES_PER_REQUEST, "max_fields": MAX_FIELDS_PER_REQUEST},
        exception_handlers=dict.fromkeys(
            (InputError, UpdateError, OSError, RequestValidationError), _convert_exception
        ),
        generate_unique_id_function=lambda route: route.name,
    )
    app.state.service = service
    app.add_middleware(AccessMiddleware, policy=policy)
    app.include_router(_api)
    app.include_router(_public)
    app.mount("/static", StaticFiles(directory=_PACKAGE_DIRECTORY / "static"))
    return app


@_api.post("/predict")
async def predict_images(
    service: _Service,
    images: _Images,
    top_k: Annotated[int, Form(ge=1, le=_MAX_TOP_K, description="The number of labels per image.")] = 3,
) -> schemas.PredictResponse:
    """Classify images."""
    async with read_images(images) as contents:
        return schemas.PredictResponse(predictions=list(await service.predict_images(contents, top_k)))


@_api.post("/learn")
async def learn_images(
    service: _Service,
    images: _Images,
    labels: _Labels,
    ids: Annotated[list[_Id] | None, Form(description="One id per image, instead of its hash.")] = None,
) -> schemas.LearnResponse:
    """Learn images, or relabel those that are stored. The update is on disk before the response is sent."""
    if ids and len(ids) != len(images):
        raise InputError(f"Got {len(images)} images but {len(ids)} ids.")
    labels = _broadcast_labels(labels, len(images))
    async with read_images(images) as contents:
        return await service.learn_images(contents, labels, ids or [])


@_api.post("/relabel")
async def relabel_examples(
    service: _Service, ids: Annotated[list[_Id], Form(description="Ids of stored examples.")], labels: _Labels
) -> schemas.RelabelResponse:
    """Change the labels of stored examples, without their images."""
    changed_count = await service.relabel_examples(ids, _broadcast_labels(labels, len(ids)))
    return schemas.RelabelResponse(relabeled=changed_count)


@_api.post("/forget")
async def forget_examples(
    service: _Service,
    images: Annotated[list[UploadFile] | None, File(description="Image files, matched by content.")] = None,
    ids: Annotated[list[_Id] | None, Form(description="Ids of stored examples.")] = None,
) -> schemas.ForgetResponse:
    """Remove examples from the learner's file and journal, and delete its previous version."""
    if not (images or ids):
        raise InputError("/forget requires images or ids.")
    async with read_images(images or []) as contents:
        return schemas.ForgetResponse(forgotten=await service.forget_examples(contents, ids or []))


@_api.post("/find")
async def find_examples(service: _Service, images: _Images) -> schemas.FindResponse:
    """Look up stored examples by their images."""
    async with read_images(images) as contents:
        return schemas.FindResponse(ids=await service.find_examples(contents))


@_api.get("/classes")
async def list_classes(service: _Service) -> schemas.ClassesResponse:
    """List the classes and their example counts."""
    return schemas.ClassesResponse(name=service.path.name, classes=await service.list_classes())


@_api.get("/label-errors")
async def find_label_errors(service: _Service) -> schemas.LabelErrorsResponse:
    """List up to 200 stored examples whose label disagrees with the other examples."""
    return schemas.LabelErrorsResponse(label_errors=await service.find_label_errors(_MAX_LABEL_ERRORS))


@_public.get("/health", responses={503: {"model": schemas.ErrorResponse}})
async def get_health(service: _Service) -> schemas.HealthResponse:
    """Check the server, without a token. The status is 503 if the learner's file cannot be reloaded."""
    await service.refresh_learner()
    if service.load_error is not None:
        raise HTTPException(503, "The learner's file cannot be reloaded.")
    return schemas.HealthResponse(status="ok")


@_public.get("/", include_in_schema=False)
async def get_page() -> FileResponse:
    return FileResponse(_PACKAGE_DIRECTORY / "static" / "index.html")


@_public.get("/docs", include_in_schema=False)
def render_reference(request: Request) -> HTMLResponse:
    template = Template((_PACKAGE_DIRECTORY / "reference.html").read_text("utf-8"), autoescape=True)
    return HTMLResponse(template.render(request.app.openapi()))


def _broadcast_labels(labels: list[str], example_count: int) -> list[str]:
    if len(labels) not in (1, example_count):
        raise InputError(
            f"Got {example_count} examples but {len(labels)} labels. Send one for each or for all."
        )
    return labels * example_count if len(labels) == 1 else labels


async def _convert_exception(request: Request, error: Exception) -> JSONResponse:
    match error:
        case RequestValidationError():
            first_error = error.errors()[0]
            location = ".".join(map(str, first_error["loc"][1:])) or "body"
            status_code, message = 422, f"Invalid {location}: {first_error['msg']}"
        case ConflictError():
            status_code, message = 409, "Another program saved the learner during this update. Retry it."
        case InputError():
            status_code, message = 422, str(error)
        case OSError():
            _logger.error("%s failed: %s", request.url.path, error)
            status_code, message = 503, f"Cannot access the learner's files: {error.strerror}"
        case _:
            status_code, message = 503, str(error)
    return JSONResponse({"detail": message}, status_code)

"""The HTTP server of a worker's episodes."""

import asyncio
import contextvars
import hashlib
import json
import resource
import secrets
import socket
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, suppress

from aiohttp import web
from pydantic import ValidationError
from yarl import URL

from rollout.agents.trajectory import Episode
from rollout.endpoint import Endpoint, anthropic, chat_completions, responses
from rollout.endpoint.exchange import KEEP_IMAGE, Api, ApiError, Event
from rollout.endpoint.session import Session
from storage.errors import InputError

MAX_REQUEST_BYTES = 16 << 20
COUNT_TOKENS = "/v1/messages/count_tokens"
ROUTES: dict[str, Api] = {
    "/v1/chat/completions": chat_completions,
    "/v1/responses": responses,
    "/v1/messages": anthropic,
    COUNT_TOKENS: anthropic,
}
MODEL = {"id": "policy", "object": "model", "type": "model", "created": 0, "owned_by": "rollbook"}


class Server:
    """Owns a listening socket, which it opens for the first episode, and the session of each key."""

    def __init__(self, host: str, side_models: Sequence[str]) -> None:
        self._host, self._side_models = host, side_models
        self._sessions: dict[str, Session] = {}
        self._listening: asyncio.Task[str] | None = None
        self._runner: web.AppRunner | None = None

    @asynccontextmanager
    async def serving(self, episode: Episode) -> AsyncIterator[tuple[Endpoint, Session]]:
        """Afterwards the key is dead, and `episode` has the trajectories to train on."""
        # In a context of its own, or every later request would be handled as a part of this episode.
        self._listening = self._listening or contextvars.Context().run(asyncio.create_task, self._listen())
        url = await asyncio.shield(self._listening)
        episode.secret = key = f"sk-rollbook-{secrets.token_hex(20)}"
        self._sessions[key] = session = Session(episode, self._side_models)
        try:
            yield Endpoint(f"{url}/v1", url, key), session
        finally:
            episode.trajectories = self._sessions.pop(key).close()

    async def close(self) -> None:
        if self._runner:
            await self._runner.cleanup()

    async def _listen(self) -> str:
        # An episode has a socket at each end, and a program has pipes too. The usual limit is 1,024.
        with suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, 2 * resource.getrlimit(resource.RLIMIT_NOFILE)[1:])
        application = web.Application(client_max_size=MAX_REQUEST_BYTES)
        application.router.add_route("*", "/{path:.*}", self._handle)
        self._runner = web.AppRunner(application, access_log=None, handler_cancellation=True, shutdown_timeout=1)
        await self._runner.setup()
        try:
            await web.TCPSite(self._runner, self._host, 0, backlog=4096).start()
        except OSError as error:
            raise InputError(f"rollout.endpoint_host: this worker cannot listen on {self._host}: {error}") from None
        host, port, *_ = self._runner.addresses[0]
        return str(
            URL.build(scheme="http", host=socket.gethostname() if host in ("0.0.0.0", "::") else host, port=port)
        )

    async def _handle(self, http: web.Request) -> web.Response:
        api = ROUTES.get(http.path, anthropic if "anthropic-version" in http.headers else chat_completions)
        given = (http.headers.get("x-api-key", ""), http.headers.get("authorization", "").partition(" ")[2])
        key = next((key for key in given if key in self._sessions), "")
        session = self._sessions.get(key)
        try:
            if session is None:
                raise ApiError("the API key is not that of an episode that is being played", 401, "invalid_api_key")
            return await _respond(http, api, session, key)
        except ApiError as error:
            refused = error
        except ValidationError as error:
            first = error.errors()[0]
            refused = ApiError(f"{'.'.join(map(str, first['loc'])) or 'the body'}: {first['msg']}")
        except InputError as error:
            refused = ApiError(str(error))
        except Exception as error:  # If the engine has failed, the episode is played again elsewhere.
            refused = ApiError(f"{type(error).__name__}: {error}", 500)
        if session:
            session.refusal = f"{refused.status} for {http.path}: {refused}"
        return web.json_response(api.error(refused), status=refused.status, headers={"x-should-retry": "false"})


async def _respond(http: web.Request, api: Api, session: Session, key: str) -> web.Response:
    if (http.method, http.path) == ("GET", "/v1/models"):
        return web.json_response({"object": "list", "data": [MODEL], "has_more": False})
    if http.method != "POST" or http.path not in ROUTES:
        raise ApiError(f"there is no {http.method} {http.path:.80}; POST to one of {', '.join(ROUTES)}", 404)
    # A tool such as `env` can show the key to the model, and whatever the model sees is stored.
    sent = (await _read(http)).replace(key.encode(), b"***")
    try:
        given = json.loads(sent)
    except (ValueError, RecursionError) as error:
        raise ApiError(f"the body is not JSON that can be read: {error}") from None
    KEEP_IMAGE.set(session.keep)
    body, request = api.parse(given)
    if http.path == COUNT_TOKENS:
        return web.json_response({"input_tokens": session.count_tokens(request)})
    repeat = http.headers.get("idempotency-key", "")
    is_retry = bool(repeat) or http.headers.get("x-stainless-retry-count", "0") != "0"
    answer = await session.answer(request, hashlib.sha256(f"{http.path} {repeat!r}".encode() + sent).digest(), is_retry)
    if not body.stream:
        return web.json_response(api.reply(body, answer))
    return web.Response(text="".join(map(_event, api.events(body, answer))), content_type="text/event-stream")


async def _read(http: web.Request) -> bytes:
    if (http.content_length or 0) <= MAX_REQUEST_BYTES:
        with suppress(web.HTTPRequestEntityTooLarge):
            return await http.read()
    raise ApiError(f"a request can have at most {MAX_REQUEST_BYTES >> 20} MiB", 413, "request_too_large")


def _event(event: Event) -> str:
    name, data = event
    return f"event: {name}\n" * bool(name) + f"data: {data if isinstance(data, str) else json.dumps(data)}\n\n"

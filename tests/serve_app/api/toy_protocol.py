"""A second protocol, with a body, streamed events and an error shape of its own."""

from dataclasses import asdict
from typing import Any

from fastapi import APIRouter, Request, Response
from pydantic import BaseModel

from outrider.serve_app.api.body_route import BodyRoute
from outrider.serve_app.api.protocol import HttpProtocol
from outrider.serve_app.api.rendering import server_sent_event
from outrider.serve_app.generation.events import Finished, ReasoningDelta, TextDelta, ToolCallDelta, ToolCallStarted
from outrider.serve_app.generation.request import GenerationRequest, Messages, ToolDefinition
from outrider.workers.core.params import SamplingParams

FIELD_NAMES = {"messages": "question", "max_tokens": "budget", "tools": "skills"}


class Question(BaseModel):
    question: str
    budget: int
    skills: dict[str, dict[str, Any]] = {}
    live: bool = False

    def to_request(self):
        return GenerationRequest(
            input=Messages([{"role": "user", "content": self.question}]),
            params=SamplingParams(max_tokens=self.budget),
            tools=[ToolDefinition(name, parameters=schema) for name, schema in self.skills.items()],
            num_reserved_tokens=self.budget,
        )


class Complaint(BaseModel):
    complaint: str
    about: str | None


def complaint_of(error):
    return Complaint(complaint=error.detail, about=error.field)


def notes_of(events):
    for event in events:
        match event:
            case ReasoningDelta(text=text):
                yield "think", {"text": text}
            case TextDelta(text=text):
                yield "say", {"text": text}
            case ToolCallStarted(name=name):
                yield "use", {"skill": name}
            case ToolCallDelta(arguments=arguments):
                yield "with", {"text": arguments}
            case Finished(reason=reason, usage=usage):
                yield "over", {"why": reason, **asdict(usage)}


class ToyRenderer:
    def whole(self, choices):
        return {"notes": list(notes_of(choices[0]))}

    def chunk(self, events):
        return b"".join(server_sent_event(data, name) for name, data in notes_of(events))

    def end(self):
        return server_sent_event({}, "bye")

    def error(self, error):
        return server_sent_event(complaint_of(error).model_dump(), "sorry")


def toy_routes(service):
    routes = APIRouter(route_class=BodyRoute)

    @routes.post("/toy/ask")
    async def ask(body: Question, http: Request) -> Response:
        request = body.to_request()
        return await service.generate(request, http, lambda _: ToyRenderer(), stream=body.live, field_names=FIELD_NAMES)

    return routes


TOY = HttpProtocol(routes=toy_routes, error_schema=Complaint, error_body=complaint_of, path_prefixes=("/toy/",))

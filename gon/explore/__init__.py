"""`gon explore`: an interactive page for a model, served on the loopback interface."""

import secrets
import socket
import threading
import webbrowser
from pathlib import Path
from typing import Any

from gon.api.model import load
from gon.utils.errors import GonError, format_option, require_extra

HOST = "127.0.0.1"


def serve(run: str | Path, port: int = 0, device: str = "auto", browser: bool = True) -> None:
    """Print the page's address, and serve it until Ctrl-C. A `port` of 0 is any free one."""
    with require_extra("explore"):
        import uvicorn
        from fastapi import FastAPI, responses
        from nicegui import ui
        from starlette.middleware.body_limit import RequestBodyLimitMiddleware
        from starlette.middleware.trustedhost import TrustedHostMiddleware

        from gon.explore import page

    explorer = page.Explorer(load(run, device), run)
    try:
        listener = socket.create_server((HOST, port))
    except (OSError, OverflowError) as error:
        raise GonError(f"cannot serve on {format_option('port')} {port}: {error}") from error
    # Other users can read the browser's command line, so the token there works only once.
    secret, launch_token = secrets.token_urlsafe(), secrets.token_urlsafe()

    async def open_page(token: str = "") -> Any:
        """Every other route that handles data needs the client id that this page holds."""
        nonlocal launch_token
        if token and token == launch_token:
            launch_token = ""
            return responses.RedirectResponse(f"/?token={secret}")
        if not secrets.compare_digest(token.encode(), secret.encode()):
            return responses.PlainTextResponse("Open the address that gon explore printed", 403)
        await ui.context.client.connected()
        await page.Page(explorer).refresh()

    app = FastAPI(openapi_url=None)
    app.add_middleware(TrustedHostMiddleware, allowed_hosts=[HOST, "localhost"])  # DNS rebinding
    app.add_middleware(RequestBodyLimitMiddleware, max_body_size=page.MAX_UPLOAD_BYTES + 2**12)
    ui.run_with(app, root=open_page, title="gon explore", show_welcome_message=False)
    prefix = f"http://{HOST}:{listener.getsockname()[1]}/?token="
    print(prefix + secret, flush=True)
    if browser:  # a text browser blocks until it exits
        threading.Thread(target=webbrowser.open, args=[prefix + launch_token], daemon=True).start()
    with listener:
        uvicorn.Server(uvicorn.Config(app, log_level="warning")).run([listener])

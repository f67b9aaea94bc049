"""Image files as people have them, and a host on 127.0.0.1 that serves them well and badly."""

import base64
import io
import threading
import time
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote

import numpy as np
from PIL import Image

from support.vision import picture


def saved(image, form="PNG", **options):
    image.save(file := io.BytesIO(), form, **options)
    return file.getvalue()


def data_url(raw):
    return f"data:image/png;base64,{base64.b64encode(raw).decode()}"


def odd_files():
    """Each file, and the RGB image that a viewer shows for it."""
    colours, grey = picture(0), picture(0).convert("L")
    exif, palette = Image.Exif(), colours.quantize(16)
    exif[0x0112] = 6  # turn it clockwise
    hole, cut_out = np.array(palette) == 3, colours.convert("RGBA")
    cut_out.putalpha(Image.fromarray(~hole))

    def on_white(image):
        return Image.fromarray(
            np.where(hole[..., None], 255, image.convert("RGB")).astype(np.uint8)
        )

    return {
        "greyscale": (saved(grey), grey.convert("RGB")),
        "16 bits": (saved(Image.fromarray(np.array(grey, np.uint16) * 257)), grey.convert("RGB")),
        "alpha": (saved(cut_out), on_white(colours)),
        "palette": (saved(palette), palette.convert("RGB")),
        "transparent GIF": (saved(palette, "GIF", transparency=3), on_white(palette)),
        "CMYK": (saved(colours.convert("CMYK"), "TIFF"), colours),
        "rotated": (saved(colours.rotate(90, expand=True), exif=exif), colours),
    }


def asking(*parts):
    """A user's message. A part with a colon in its first word is a URL."""
    content = [
        {"type": "image_url", "image_url": {"url": own}}
        if ":" in own.split()[0]
        else {"type": "text", "text": own}
        for own in parts
    ]
    return [{"role": "user", "content": content}]


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.asked.append((self.headers["Host"].partition(":")[0], self.path))
        _, kind, *rest = self.path.split("/", 2)
        self.send_response({"to": 302, "loop": 302, "missing": 404}.get(kind, 200))
        if kind in ("to", "loop"):
            self.send_header("Location", unquote(rest[0]) if rest else self.path)
        self.end_headers()
        with suppress(OSError):
            if kind == "slow":  # no pause is long enough for a socket's own timeout
                for byte in self.server.image[:100]:
                    self.wfile.write(bytes([byte]))
                    self.server.released.wait(0.2)
            elif kind == "held":
                self.server.released.wait(60)
            self.wfile.write(self.server.image[100 * (kind == "slow") :])
            self.wfile.write(bytes(4 << 20 if kind == "large" else 0))

    def log_message(self, *args):
        pass


@contextmanager
def host(image):
    """It has `url`, `asked` (each request's host and path), and `released`, which ends waits."""
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        server.image, server.asked, server.released = image, [], threading.Event()
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield server
        finally:
            server.released.set()
            server.shutdown()


def wait_for(server, path, count):
    for _ in range(600):
        if sum(own == path for _, own in server.asked) >= count:
            return
        time.sleep(0.05)
    raise AssertionError(f"{path} was not asked for {count} times")

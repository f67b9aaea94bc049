"""Ask SmolVLM about a picture, through the OpenAI server of an unmodified vLLM."""

import argparse
import base64
import io
import socket
import subprocess
import sys
import time
from pathlib import Path

import openai
from PIL import Image, ImageDraw


def drawing() -> bytes:
    """A red circle beside a blue square."""
    image, file = Image.new("RGB", (800, 200), "white"), io.BytesIO()
    pen = ImageDraw.Draw(image)
    pen.ellipse((140, 20, 300, 180), fill="red")
    pen.rectangle((500, 20, 660, 180), fill="blue")
    image.save(file, "PNG")
    return file.getvalue()


def ask(client: openai.OpenAI, model: str, picture: bytes, question: str) -> str:
    url = f"data:image/png;base64,{base64.b64encode(picture).decode()}"
    reply = client.chat.completions.create(
        model=model,
        messages=[
            {
                "role": "user",
                "content": [
                    {"type": "image_url", "image_url": {"url": url}},
                    {"type": "text", "text": question},
                ],
            }
        ],
        temperature=0,
        max_tokens=48,
    )
    return reply.choices[0].message.content or ""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("question", nargs="?", default="Which shapes and colours do you see?")
    parser.add_argument("--image", type=Path, help="A file. By default, a drawing of two shapes.")
    parser.add_argument("--model", default="HuggingFaceTB/SmolVLM-256M-Instruct")
    parser.add_argument("--dtype", default="auto")
    given = parser.parse_args()
    picture = given.image.read_bytes() if given.image else drawing()

    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    options = f"--host 127.0.0.1 --port {port} --max-model-len 2048 --swap-space 0".split()
    command = [sys.executable, "-m", "vllm_hijack", "serve", given.model, "--dtype", given.dtype]
    with subprocess.Popen([*command, *options], stdout=sys.stderr) as server:
        try:
            client = openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="unused")
            while not is_up(client):
                if server.poll() is not None:
                    sys.exit("The server did not start. Its log is above.")
                time.sleep(1)
            answer = ask(client, given.model, picture, given.question)
        finally:
            server.terminate()
    print(f"\nQ: {given.question}\nA: {answer.strip()}")


def is_up(client: openai.OpenAI) -> bool:
    try:
        return bool(client.with_options(max_retries=0).models.list().data)
    except openai.APIConnectionError:
        return False


if __name__ == "__main__":
    main()

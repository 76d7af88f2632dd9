"""A picture that needs no download."""

from PIL import Image, ImageDraw


def house(width: int = 512, height: int = 384) -> Image.Image:
    """A red house and a tree under the sun."""
    image = Image.new("RGB", (1024, 768), "skyblue")
    draw = ImageDraw.Draw(image)
    draw.rectangle((0, 560, 1024, 768), fill="forestgreen")
    draw.ellipse((820, 50, 970, 200), fill="gold")
    draw.rectangle((200, 360, 560, 640), fill="firebrick")
    draw.polygon([(160, 360), (380, 170), (600, 360)], fill="dimgray")
    draw.rectangle((340, 490, 420, 640), fill="saddlebrown")
    for left in (230, 450):
        draw.rectangle((left, 410, left + 80, 490), fill="lightcyan", outline="white", width=6)
    draw.rectangle((740, 460, 780, 640), fill="saddlebrown")
    draw.ellipse((660, 290, 860, 500), fill="darkgreen")
    return image.resize((width, height), Image.Resampling.LANCZOS)

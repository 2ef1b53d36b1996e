import io
import shutil
import subprocess
from xml.etree import ElementTree

import numpy as np
import pytest
from PIL import Image, ImageCms, PngImagePlugin

import metacloak
from metacloak.imaging.containers import replace_metadata
from metacloak.imaging.reader import InputImage
from metacloak.imaging.rights import RightsValue, read_rights
from metacloak.imaging.writer import FORMATS, is_marked

needs_exiftool = pytest.mark.skipif(not shutil.which("exiftool"), reason="no exiftool")
OPTIONS = {"model": "mini", "method": "photoguard", "steps": 4}
SOURCE_XMP = """<?xpacket begin="\ufeff" id="W5M0MpCehiHzreSzNTczkc9d"?>
<x:xmpmeta xmlns:x="adobe:ns:meta/">
<rdf:RDF xmlns:rdf="http://www.w3.org/1999/02/22-rdf-syntax-ns#">
<rdf:Description xmlns:d="http://purl.org/dc/elements/1.1/"
  xmlns:p="http://ns.adobe.com/photoshop/1.0/" xmlns:r="http://ns.adobe.com/xap/1.0/rights/"
  xmlns:m="http://ns.adobe.com/xap/1.0/mm/" p:Credit="A &amp; B &lt;Agency&gt;" p:City="secret">
<d:creator><rdf:Seq><rdf:li>Zoë</rdf:li><rdf:li>写真</rdf:li></rdf:Seq></d:creator>
<r:UsageTerms><rdf:Alt><rdf:li xml:lang="x-default">Editorial</rdf:li>
<rdf:li xml:lang="de">Redaktionell</rdf:li></rdf:Alt></r:UsageTerms>
<m:Pantry><rdf:Bag><rdf:li><rdf:Description p:Credit="secret"/></rdf:li></rdf:Bag></m:Pantry>
</rdf:Description></rdf:RDF></x:xmpmeta><?xpacket end="w"?>""".encode()


def make_exif():
    exif = Image.Exif()
    exif[0x013B], exif[0x8298], exif[0x010F] = "Camera owner", "© Zoë".encode(), "secret"
    return exif


def encode_image(image, format_name, **options):
    file = io.BytesIO()
    image.save(file, format_name, **options)
    return file.getvalue()


def read_xmp_texts(path):
    with Image.open(path) as image:
        (graph,) = ElementTree.fromstring(image.info["xmp"])
    return {
        element.tag.partition("}")[2]: list(element.itertext())
        for description in graph
        for element in description
    }


@pytest.mark.parametrize("output_format", FORMATS)
def test_rights_are_kept_by_default_and_can_be_stripped(make_image, tmp_path, output_format):
    make_image().save(source := tmp_path / "a.jpg", xmp=SOURCE_XMP, exif=make_exif())
    options = OPTIONS | {"format": output_format}
    (photo,) = metacloak.protect(source, tmp_path / "out", **options).photos
    opt_out = {"DataMining": ["http://ns.useplus.org/ldf/vocab/DMI-PROHIBITED-AIMLTRAINING"]}
    assert read_xmp_texts(photo.path) == opt_out | {
        "creator": ["Zoë", "写真"],
        "rights": ["© Zoë"],
        "Credit": ["A & B <Agency>"],
        "UsageTerms": ["Editorial", "Redaktionell"],
    }
    assert b"secret" not in photo.path.read_bytes()
    expected_pixels = photo.image.tobytes()
    (photo,) = metacloak.protect(source, tmp_path / "out", strip_metadata=True, **options).photos
    assert read_xmp_texts(photo.path) == opt_out and "Zoë".encode() not in photo.path.read_bytes()
    assert photo.image.tobytes() == expected_pixels


def test_rights_of_a_pil_image_are_kept(make_image, tmp_path):
    image = Image.open(io.BytesIO(encode_image(make_image(), "JPEG", exif=make_exif())))
    result = metacloak.protect([make_image(seed=1), image], tmp_path, **OPTIONS)
    creators = [read_xmp_texts(photo.path).get("creator") for photo in result.photos]
    assert creators == [None, ["Camera owner"]]


@pytest.mark.parametrize("format_name", ["JPEG", "PNG", "WEBP", "AVIF", "TIFF"])
def test_exif_rights_are_read_from_each_format(make_image, format_name):
    rights = read_rights(encode_image(make_image(), format_name, exif=make_exif()))
    assert rights == {
        "dc:creator": [RightsValue("Camera owner")],
        "dc:rights": [RightsValue("© Zoë")],
    }


def test_rights_are_read_beside_a_chunk_that_pillow_rejects(make_image):
    text = PngImagePlugin.PngInfo()
    text.add_text("Comment", "x" * 2**21, zip=True)
    rights = read_rights(encode_image(make_image(), "PNG", pnginfo=text, exif=make_exif()))
    assert rights["dc:rights"] == [RightsValue("© Zoë")]


def test_iptc_rights_are_read_beside_malformed_xmp(make_image):
    datasets = {80: "Zoë".encode("latin-1"), 110: "写真".encode(), 90: b"secret"}
    records = b"".join(b"\x1c\2%c%b%b" % (n, len(v).to_bytes(2), v) for n, v in datasets.items())
    payload = b"Photoshop 3.0\x008BIM\4\4\0\0" + len(records).to_bytes(4) + records
    segment = b"\xff\xed" + (len(payload) + 2).to_bytes(2) + payload
    content = encode_image(make_image(), "JPEG", xmp=b"<broken", exif=make_exif())
    assert read_rights(content[:2] + segment + content[2:]) == {
        "dc:creator": [RightsValue("Zoë")],
        "dc:rights": [RightsValue("© Zoë")],
        "photoshop:Credit": [RightsValue("写真")],
    }


@pytest.mark.parametrize("mode", ["L", "RGB", "RGBA"])
@pytest.mark.parametrize("name", FORMATS)
def test_output_is_tagged_srgb_with_unchanged_pixels(make_image, tmp_path, name, mode):
    image, output_format = make_image().convert(mode), FORMATS[name]
    if mode == "RGBA":
        image.putalpha(make_image(seed=1).convert("L"))
        image = image.convert("RGB") if name == "jpeg" else image
    expected = Image.open(io.BytesIO(encode_image(image, name, **output_format.options)))
    long_rights = {"dc:rights": [RightsValue("x" * 60_001)]}
    content = replace_metadata(output_format.encode(image), long_rights)
    (path := tmp_path / f"a{output_format.suffix}").write_bytes(content)
    assert is_marked(content) and read_rights(content) == long_rights
    assert np.array_equal(InputImage(path, "a").load_pixels(), expected)
    with Image.open(path) as written:
        if name == "png":
            assert written.info["srgb"] == 0
        else:
            profile = ImageCms.ImageCmsProfile(io.BytesIO(written.info["icc_profile"])).profile
            assert "sRGB" in profile.profile_description
            assert profile.xcolor_space == ("GRAY" if written.mode == "L" else "RGB ")


@needs_exiftool
@pytest.mark.parametrize("tag", ["XMP:Creator", "IPTC:By-line", "EXIF:Artist"])
@pytest.mark.parametrize("suffix", ["jpg", "png", "tif", "jp2"])
def test_rights_written_by_exiftool_are_read(make_image, tmp_path, suffix, tag):
    make_image().save(path := tmp_path / f"a.{suffix}")
    subprocess.run(["exiftool", "-q", f"-{tag}=Zoë", "-IPTC:City=secret", path], check=True)
    assert read_rights(path.read_bytes()) == {"dc:creator": [RightsValue("Zoë")]}


@needs_exiftool
@pytest.mark.parametrize("name", FORMATS)
def test_exiftool_reads_the_rights(make_image, name):
    rights = read_rights(encode_image(make_image(), "JPEG", xmp=SOURCE_XMP, exif=make_exif()))
    content = replace_metadata(FORMATS[name].encode(make_image()), rights, "0-1-2")
    command = ["exiftool", "-s3", "-Artist", "-Copyright", "-Credit", "-UsageTerms-de", "-Warning"]
    output = subprocess.run([*command, "-"], input=content, capture_output=True, check=True).stdout
    assert output.decode().splitlines() == ["Zoë; 写真", "© Zoë", "A & B <Agency>", "Redaktionell"]

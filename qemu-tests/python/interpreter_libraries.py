"""Cells for the code interpreter, which use each of its libraries as a model's code would."""

# %% Numbers
import numpy as np
import numpy.testing
from scipy import optimize, stats

numpy.testing.assert_allclose(optimize.minimize_scalar(lambda x: (x - 2) ** 2).x, 2)
assert stats.norm.cdf(0) == 0.5

# %% Learning
from sklearn.datasets import load_iris
from sklearn.linear_model import LogisticRegression

features, kinds = load_iris(return_X_y=True)
assert LogisticRegression(max_iter=200).fit(features, kinds).score(features, kinds) > 0.9

# %% Tables
import pandas as pd

table = pd.DataFrame({"city": ["東京", "Köln"], "people": np.array([14, 1])})
for name, engine in [("a.xlsx", "openpyxl"), ("b.xlsx", "xlsxwriter"), ("c.ods", "odf")]:
    table.to_excel(name, index=False, engine=engine)
    pd.testing.assert_frame_equal(pd.read_excel(name), table)
assert "| Köln" in table.to_markdown()
assert "<table" in table.style.highlight_max().to_html()

# %% Charts in other scripts, under a theme that chooses its own font
import io
import warnings

import matplotlib.pyplot as plt
import seaborn

seaborn.set_theme()
seaborn.barplot(table, x="city", y="people").set_title("人口 인구 ประชากร 🎉")
with warnings.catch_warnings():
    warnings.filterwarnings("error", message="Glyph .* missing")
    plt.savefig(io.BytesIO(), format="png")

# %% Interactive charts
import plotly.express

assert "Köln" in plotly.express.bar(table, x="city", y="people").to_dict()["data"][0]["x"]
assert len(plotly.express.bar(table, x="city", y="people").to_html()) > 1 << 20
plotly.express.bar(table, x="city", y="people").show()

# %% Documents
import docx
import pypdf
from reportlab.pdfgen.canvas import Canvas

canvas = Canvas("a.pdf")
canvas.drawString(100, 100, "on paper")
canvas.save()
assert pypdf.PdfReader("a.pdf").pages[0].extract_text().strip() == "on paper"
document = docx.Document()
document.add_paragraph("in Word")
document.save("a.docx")
assert docx.Document("a.docx").paragraphs[0].text == "in Word"

# %% The web
import bs4
import jinja2
import requests
import yaml

page = jinja2.Template("<p>{{ word }}</p>").render(yaml.safe_load("word: hello"))
assert bs4.BeautifulSoup(page, "lxml").p.text == "hello"
assert requests.get("http://127.0.0.1:49999/health", timeout=60).ok

// Add an SVG download button to each chart's toolbar. Plotly's config allows only one image format.
document.onpointerover = document.onkeyup = () => {
  for (const chart of document.querySelectorAll(".js-plotly-plot:not(:has(.modebar-btn.svg))")) {
    const button = document.createElement("button");
    Object.assign(button, { className: "modebar-btn svg", textContent: "SVG", title: "Download as SVG" });
    button.onclick = () => {
      const { filename } = chart._context.toImageButtonOptions;
      window.Plotly.downloadImage(chart, { format: "svg", filename, width: null, height: null });
    };
    chart.querySelector(".modebar-group")?.append(button);
  }
};

"""Make the last stage of a pretrained ResNet-50 deformable, and train only its offsets.

This needs transformers, and downloads microsoft/resnet-50 (100 MB) from Hugging Face.
"""

import torch
from picture import panels, save
from skimage import data
from transformers import ResNetForImageClassification

import subpixel as sp


def deformable(conv):
    """A layer with the weights of ``conv``. Its offsets start at zero, so it computes the same."""
    layer = sp.nn.DeformConv2dPack(conv.in_channels, conv.out_channels, 3, conv.stride, conv.padding)
    layer.weight = conv.weight
    return layer


photo = sp.resize(data.chelsea()[:, 90:390], 224, mode="cubic", like="pillow", data_format="HWC")
mean, deviation = torch.tensor([0.485, 0.456, 0.406]), torch.tensor([0.229, 0.224, 0.225])
batch = ((torch.tensor(photo) / 255 - mean) / deviation).permute(2, 0, 1)[None]
model = ResNetForImageClassification.from_pretrained("microsoft/resnet-50").eval().requires_grad_(False)
before = model(batch).logits

for block in model.resnet.encoder.stages[-1].layers:
    layer = block.layer[1].convolution = deformable(block.layer[1].convolution)
torch.testing.assert_close(model(batch).logits, before, atol=1e-3, rtol=0)

# A real fine-tuning would loop over a data set. Here the offsets learn one label for one photograph.
offsets = []
layer.conv_offset.register_forward_hook(lambda module, args, result: offsets.append(result.detach()))
label = model.config.label2id["tabby, tabby cat"]
optimizer = torch.optim.Adam([p for p in model.parameters() if p.requires_grad], lr=2e-4)
for _ in range(8):
    optimizer.zero_grad()
    output = model(batch, labels=torch.tensor([label]))
    output.loss.backward()
    optimizer.step()
chances = [logits.softmax(1)[0, label].item() for logits in (before, output.logits)]
print(f"The probability of a tabby cat went from {chances[0]:.2f} to {chances[1]:.2f}")
assert chances[1] > chances[0] + 0.1

figure, row = panels({"photograph": photo, "taps of one output, at first": photo, "after training": photo})
window = torch.cartesian_prod(*[torch.arange(2.0, 5)] * 2)  # around (3, 3) of the last map, of 7×7 pixels
for axes, offset in ((row[1], offsets[0]), (row[2], offsets[-1])):
    y, x = 32 * (window + offset[0, :, 3, 3].view(9, 2)).T
    axes.scatter(x, y, c="cyan", edgecolors="black")
save(figure)

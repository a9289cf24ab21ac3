"""torchvision's operators. That package needs its own release of torch, so these run with the sweeps."""

import pytest
import torch

import exporter

ops = pytest.importorskip("torchvision.ops")
detection = pytest.importorskip("torchvision.models.detection")
CORNERS = torch.rand(12, 2, 2, generator=torch.Generator().manual_seed(0)).cumsum(1).flatten(1) * 8
CLASSES = torch.arange(12) % 2


def leaves(*shapes):
    torch.manual_seed(0)
    return tuple(torch.randn(shape, requires_grad=True) for shape in shapes)


REGIONS = (*leaves((2, 3, 9, 10)), torch.cat([CLASSES[:, None], CORNERS - 2], 1))
CASES = {
    "nms": (lambda boxes, scores: ops.nms(boxes, scores, 0.2), (CORNERS, CORNERS.sum(1).sin())),
    "batched_nms": (
        lambda boxes, x: ops.batched_nms(boxes, x, CLASSES, 0.1),
        (CORNERS, CORNERS.sum(1).sin()),
    ),
    "roi_align": (lambda x, regions: ops.roi_align(x, regions, (2, 3), 0.8, 2), REGIONS),
    "adaptive roi_align": (lambda x, regions: ops.roi_align(x, regions, (2, 3), 0.8, -1, True), REGIONS),
    "paste_masks_in_image": (
        lambda masks, boxes: detection.roi_heads.paste_masks_in_image(masks, boxes, (19, 23)),
        (*leaves((12, 1, 5, 5)), CORNERS * 2 - 1),
    ),
    "deform_conv2d": (
        lambda x, offset, weight, bias, mask: ops.deform_conv2d(
            x, offset, weight, bias, (2, 1), (1, 0), (1, 2), mask
        ),
        leaves((2, 4, 7, 8), (2, 24, 4, 6), (6, 2, 3, 2), (6,), (2, 12, 4, 6)),
    ),
}


@pytest.mark.parametrize("target", ["stablehlo", "onnx"])
@pytest.mark.parametrize("name", CASES)
def test_an_operator_and_its_gradients(name, target):
    model, args = CASES[name]
    report = exporter.check(exporter.export_gradients(model, args, target=target), model, args)
    assert report.passed, report


@pytest.mark.parametrize("target", ["stablehlo", "onnx"])
def test_a_detector_that_finds_one_box_or_none(target):
    def detect(boxes, scores, masks):
        chosen = scores > 0
        kept = ops.nms(boxes[chosen], scores[chosen], 0.2)
        return kept, detection.roi_heads.paste_masks_in_image(
            masks[chosen][kept], boxes[chosen][kept], (17, 18)
        )

    masks, scores = leaves((12, 1, 4, 4))[0].detach(), torch.arange(12.0)
    run = exporter.export(detect, (CORNERS, scores, masks), target=target).compile()
    for least in (0, 10, 11):
        args = (CORNERS, scores - least, masks)
        torch.testing.assert_close(run(*args), detect(*args))


@pytest.mark.parametrize("target", ["stablehlo", "onnx"])
def test_mask_rcnn_with_and_without_proposals(target):
    torch.manual_seed(0)
    backbone = torch.nn.Conv2d(3, 4, 8, 8, bias=False)
    backbone.out_channels = 4
    model = detection.MaskRCNN(
        backbone,
        3,
        min_size=32,
        max_size=64,
        image_mean=[0, 0, 0],
        rpn_anchor_generator=detection.rpn.AnchorGenerator(((8, 16),), ((1.0,),)),
        rpn_score_thresh=0.50001,  # A black image scores a half everywhere.
        rpn_post_nms_top_n_test=5,
        box_roi_pool=ops.MultiScaleRoIAlign(["0"], 2, 1),
        box_detections_per_img=3,
        mask_roi_pool=ops.MultiScaleRoIAlign(["0"], 2, 1),
    ).eval()
    image = torch.rand(3, 30, 40)
    run = exporter.export(model, ([image],), target=target).compile()
    for given, found in ((image, 3), (image * 0, 0)):
        wanted = model([given])
        assert len(wanted[0]["masks"]) == found
        torch.testing.assert_close(run([given]), wanted)

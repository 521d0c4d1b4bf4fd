"""Other libraries' deformable attention kernels, as further providers. None of them has one for a CPU."""

import torch


def deformable_attention(inputs, device):
    """Each peer gets its inputs in the dtypes and layout that it needs, prepared outside the timed call."""
    size = inputs["size"]
    counts = size.points_per_level
    has_equal_counts = len(set(counts)) == 1
    shapes = torch.tensor(size.shapes, device=device)
    starts = shapes.prod(1).cumsum(0) - shapes.prod(1)
    value, locations, weights = (leaf.detach() for leaf in inputs["leaves"])
    if has_equal_counts:
        locations = locations.unflatten(3, (len(counts), -1))
        weights = weights.unflatten(3, (len(counts), -1))

    def prepared(dtype):
        """Locations stay fp32, so a peer that takes one dtype for everything runs in fp32."""
        return value.to(dtype).clone(), locations.clone(), weights.to(dtype).clone(), inputs["grad"].to(dtype)

    def checked(step):
        expected = inputs["expected"]().float()
        torch.testing.assert_close(step()[0].float(), expected, rtol=0, atol=0.03 * expected.abs().max().item())
        return step

    def through_autograd(attend, dtype):
        *leaves, grad = prepared(dtype)
        leaves = [leaf.requires_grad_() for leaf in leaves]

        def step():
            output = attend(leaves[0], shapes, starts, *leaves[1:])
            return output, *torch.autograd.grad(output, leaves, grad)

        return checked(step)

    def deformops():
        from deformops.registry import msda

        return through_autograd(msda, value.dtype)

    def birder():
        from birder.ops.msda import MultiScaleDeformableAttention

        op = MultiScaleDeformableAttention()
        if has_equal_counts:
            return through_autograd(lambda *given: op(*given, 64, size.shapes), torch.float32)
        on_device = torch.tensor(counts, device=device)
        return through_autograd(
            lambda *given: op.forward_packed(*given, on_device, 64, size.shapes, counts), torch.float32
        )

    def original():
        import MultiScaleDeformableAttention as extension

        values, *points, grad = prepared(torch.float32)
        given = values, shapes, starts, *points
        return checked(
            lambda: (extension.ms_deform_attn_forward(*given, 64), *extension.ms_deform_attn_backward(*given, grad, 64))
        )

    providers = {"birder": birder}
    if has_equal_counts:
        providers |= {"deformops": deformops, "MultiScaleDeformableAttention": original}
    return providers if device.type == "cuda" else {}

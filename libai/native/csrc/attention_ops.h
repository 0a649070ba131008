// The ops of attention: their shapes, splits and kernels.
#pragma once

#include "op_definition.h"

namespace libai {

inline user_op::OpRegistry NewAttentionOp(const char* name) {
  user_op::OpRegistry op = NewOp(name);
  WithDropout(op.Input("query").OptionalInput("key").OptionalInput("value").OptionalInput("bias"))
      .OptionalInput("mask").Attr<bool>("causal").Attr<double>("scale").Attr<bool>("split_heads")
      .SetGetSbpFn([](user_op::SbpContext* c) {
        const bool mask_per_sample = c->user_op_conf().has_input("mask", 0) && ShapeOf(c, "mask").At(0) != 1;
        OfferSplit(c, 0, {{"first_sample", kWhole}, {"mask", mask_per_sample ? 0 : kWhole}, {"bias", kWhole},
                          {"dbias", kSummed}});
        if (c->Attr<bool>("split_heads")) {
          OfferSplit(c, 2, {{"first_sample", kWhole}, {"mask", kWhole}, {"bias", 1}, {"dbias", 1}});
        }
        return Status::Ok();
      });
  return op;
}

inline Attention AttentionOf(const Call& c, const DropoutKey& dropout) {
  Attention a{*c.shard};
  const bool packed = !c.Has("key");
  a.keys = c.Shape(packed ? "query" : "key").At(1);
  a.groups = c.Shape(packed ? "query" : "key").At(2);
  a.pitch = c.Columns("query");
  a.width = packed ? a.pitch / 3 : a.pitch;
  a.q = c.Data("query");
  a.k = packed ? a.q + a.width : c.Data("key");
  a.v = packed ? a.k + a.width : c.Data("value");
  a.optional_bias = c.Data("bias");
  if (c.Has("mask")) {
    const of::ShapeView shape = c.Shape("mask");
    a.optional_mask = c.Data<bool>("mask");
    a.mask_batch_stride = shape.At(0) == 1 ? 0 : shape.Count(1);
    a.mask_query_stride = shape.At(2) == 1 ? 0 : a.keys;
  }
  a.causal = c.Attr<bool>("causal");
  a.scale = c.Attr<double>("scale");
  a.optional_dropout = c.Has("first_sample") ? &dropout : nullptr;
  return a;
}

inline void RegisterAttention() {
  Define(NewAttentionOp("libai_attention").Output("out")
      .SetLogicalTensorDescInferFn([](user_op::InferContext* c) {
        of::Shape shape = c->InputShape("query", 0);
        if (!c->has_input("key", 0)) shape.Set(3, shape.At(3) / 3);
        c->SetOutputShape("out", 0, shape);
        return Status::Ok();
      }));
  Register({"libai_attention", "query", [](const Call& c) {
    Attend(AttentionOf(c, DropoutKeyOf(c)), c.Data("out"));
  }, /*sharded=*/true});

  Define(NewAttentionOp("libai_attention_grad").Input("dout")
      .Output("dquery").OptionalOutput("dkey").OptionalOutput("dvalue").OptionalOutput("dbias")
      .SetLogicalTensorDescInferFn(ShapesOfInputs));
  Register({"libai_attention_grad", "query", [](const Call& c) {
    const DropoutKey dropout = DropoutKeyOf(c);
    const Attention a = AttentionOf(c, dropout);
    float *dq = c.Data("dquery"), *dk = c.Has("key") ? c.Data("dkey") : dq + a.width;
    AttendGrad(a, c.Data("dout"), {dq, dk, c.Has("key") ? c.Data("dvalue") : dk + a.width, c.Data("dbias")});
  }, /*sharded=*/true});
}

inline void RegisterRotary() {
  Define(NewOp("libai_rotary").Input("x").OptionalInput("positions").Output("y")
      .Attr<double>("base").Attr<double>("direction").SetLogicalTensorDescInferFn(ShapedAs("x"))
      .SetGetSbpFn([](user_op::SbpContext* c) {
        const bool per_sample = c->user_op_conf().has_input("positions", 0) && ShapeOf(c, "positions").At(0) != 1;
        OfferSplit(c, 0, {{"positions", per_sample ? 0 : kWhole}});
        OfferSplit(c, 2, {{"positions", kWhole}});
        return Status::Ok();
      }));
  Register({"libai_rotary", "x", [](const Call& c) {
    const of::ShapeView shape = c.Shape("x");
    Rotate({shape.At(0), shape.At(1), shape.At(2), shape.At(3), c.Data<Index>("positions"),
            c.Has("positions") && c.Shape("positions").At(0) == 1, c.Attr<double>("base"),
            c.Attr<double>("direction")}, c.Data("x"), c.Data("y"));
  }});
}

}  // namespace libai
